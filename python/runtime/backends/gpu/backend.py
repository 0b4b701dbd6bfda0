"""The hybrid back end."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtime import _native
from runtime.backends.common.late.room import outlook
from runtime.backends.common.late.supply import LateExperts
from runtime.backends.common.pieces import PiecedSteps
from runtime.backends.common.pools import context_text, pages_for
from runtime.backends.common.store import WeightStore
from runtime.backends.common.tables import TableInputs
from runtime.backends.common.tiers import Tiered, in_tiers
from runtime.backends.cpu.plan import size_text
from runtime.backends.gpu.buckets import Bucket, Shape, shape_for
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.experts.balance import PROBE_ROWS
from runtime.backends.gpu.experts.host import HostExperts
from runtime.backends.gpu.inputs import (
    Inputs,
    Integers,
    Layout,
    drafts_as_decodes,
    locate,
    spans_of,
)
from runtime.backends.gpu.interpreter import Interpreter
from runtime.backends.gpu.journals import Journals
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import FEW_ROWS, MAX_RECORDINGS
from runtime.errors import ModelError
from runtime.graph import Batch
from runtime.graph.backend import LoadState, Pool, outcome_of
from runtime.graph.graph import EVERY_ROW
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress


class HybridBackend:
    """Implements `Backend` and `PortablePages`, and owns the device."""

    max_drafted = _native.MAX_DRAFTED

    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        progress: Progress | None = None,
        store: WeightStore | None = None,
        counts_file: Path | None = None,
    ) -> None:
        """Stages of one model, planned for the same teams, share a pool by sharing a store.

        `counts_file` keeps how often each expert is picked, from one run to the next.
        """
        self.plan, self.device = plan, device
        self.on_loading: Progress | None = None
        self._late: LateExperts | None = None
        self.vocab_size = plan.vocab_size
        self._pieced = PiecedSteps(list(plan.spec.outputs))
        self.chunk = plan.chunk
        self.context = plan.context
        self.page_size = _native.PAGE_TOKENS
        self.pools: Sequence[Pool] = plan.pools
        self.state_count = plan.state_count
        self._journals = Journals(plan.state_count)
        self.numerics = (
            f"{plan.card.name}, torch {torch.__version__}, {plan.host.kernels.name}, "
            f"{plan.host.shards}, {plan.host.cache_type.name}"
        )
        self._interpreter: Interpreter | None = None
        self._latest: Tiered | None = None
        self._buckets: dict[Shape, Bucket] = {}  # the longest unused first
        self._in_use = threading.RLock()  # `read_page` waits for a step
        try:
            if store:  # whose owner has checked the host's memory, before any was taken
                plan.check_gpu()
            else:
                plan.check()
            with self._on_device():
                store = store or WeightStore(plan.host.machine, plan.host.teams, plan.graph.weights)
                inputs, pages = plan.graph.inputs.values(), plan.pools[0].pages
                self._tables = TableInputs(inputs, pages, store.readers)
                self._interpreter = self._interpret(store, progress, counts_file)
                self._result_width = self._interpreter.results.shape[1]
                if (host := self._host) and host.late:
                    self._late = host.late
                    host.late.start(plan.experts_late, progress)
                self._outlook = outlook(plan.graph, plan.share_on_disk)
                self._warm_up()
                parts = map(self._pages, range(len(self.pools) + bool(self.state_count)))
                self.page_bytes: Sequence[int] = [sum(p.shape[1] for p in pool) for pool in parts]
        except BaseException:
            self.close()
            raise

    @property
    def interpreter(self) -> Interpreter:
        if self._interpreter is None:
            raise ValueError("the model is closed")
        return self._interpreter

    @property
    def _host(self) -> HostExperts | None:
        return experts.host if (experts := self.interpreter.experts) else None

    def step(self, batch: Batch) -> Floats:
        """A step too long for the CPU waits for the load's end. If a read fails, it is cut."""
        most = len(batch.tokens)
        if (late := self._late) and self._host and self._host.is_loading:
            if self.plan.short_chunk < most <= self.chunk:
                with suppress(ModelError):
                    late.cache.fill(self.on_loading)
                most = most if late.is_complete else self.plan.short_chunk
            if late.is_complete:
                self._settle(self._host)
        return self._pieced.step(batch, most, self._looked_up_step, self.output)

    def load_state(self) -> LoadState:
        return late.cache.state() if (late := self._late) else LoadState()

    def _settle(self, host: HostExperts) -> None:
        """Ends the load, and warms up as a whole load would have, on pages that it restores."""
        with self._on_device():
            host.settle()
            self._buckets.clear()
            used = [pages_for(PROBE_ROWS)] * len(self.pools) + [1] * bool(self.state_count)
            parts = [part[:count] for pool, count in enumerate(used) for part in self._pages(pool)]
            saved = [part.to("cpu", copy=True) for part in parts]
            try:
                self._warm_up()
            finally:
                for part, copy in zip(parts, saved, strict=True):
                    part.copy_(copy)

    def _looked_up_step(self, batch: Batch) -> Floats:
        return self._tables.step(batch, self._checked_step)

    def _checked_step(self, batch: Batch) -> Floats:
        if not (late := self._late) or late.is_complete:
            return self._whole_step(batch)
        with late.step(self.on_loading):
            results = self._whole_step(batch)
        return late.checked(batch, results, self._latest.rows if self._latest else None)

    def _whole_step(self, batch: Batch) -> Floats:
        places = locate(batch, self.vocab_size, self.pools)
        if not self.state_count:
            stateless = batch if batch.states is None else replace(batch, states=None)
            return self._step_in_tiers(stateless, places)
        with_runs = self._journals.with_runs(in_tiers(batch, ()).batch)  # no row is skipped
        results = self._step(with_runs, places)
        self._journals.note(with_runs)
        return results

    def _step_in_tiers(self, batch: Batch, places: Integers) -> Floats:
        """A replay takes every row of a prompt's short end sooner than launches take fewer."""
        is_light = self.plan.is_whole or len(batch.tokens) <= FEW_ROWS
        has_choice = is_light and len(batch.outputs) and batch.first_read is not None
        replays = has_choice and shape_for(batch, int(places[0].max()) + 1, self.plan)
        self._latest = tiered = in_tiers(batch, () if replays else self.interpreter.tiers)
        results = self._step(
            tiered.batch, places if tiered.rows is None else places[:, tiered.rows]
        )
        return self._as_given(next(iter(self.plan.graph.outputs)), results)

    def _as_given(self, name: str, values: Floats) -> Floats:
        graph = self.plan.graph
        if not self._latest or graph.outputs[name] in graph.on_outputs:
            return values
        return self._latest.as_given(values, graph.lookbacks.get(name, EVERY_ROW))

    def _step(self, batch: Batch, places: Integers) -> Floats:
        experts = self.interpreter.experts
        rows, outputs = len(batch.tokens), len(batch.outputs)
        if max(rows, outputs) > self.chunk:
            raise ValueError("the batch has more rows than the chunk size")
        if int(places[0].max()) >= self.pools[0].pages * self.page_size:
            raise ValueError("a sequence is longer than the context")
        batch = drafts_as_decodes(batch, places)
        results = outputs if self.plan.spec.head.x.buffer.on_outputs else rows
        by_layer = self.interpreter.expert_rows(batch) if max(rows, outputs) > FEW_ROWS else []
        with self._on_device(), experts.step(rows, outputs, by_layer) if experts else nullcontext():
            self.interpreter.lay_out(max(rows, outputs))
            shape = shape_for(batch, int(places[0].max()) + 1, self.plan)
            if shape and batch.first_read is None and self.interpreter.ports.can_replay(batch):
                return self._run_padded(batch, places, shape, results)
            self.interpreter.run_tiers(self._sent(batch, places), batch)
            return self._read_results(results)

    def output(self, name: str, batch: Batch) -> Floats:
        """One of the graph's later outputs, for the batch of the latest step."""
        if name in self._pieced.outputs:
            return self._pieced.outputs[name]
        with self._on_device():
            return self._as_given(name, self.interpreter.ports.read(name, batch))

    def output_rows(self, name: str, batch: Batch, rows: Integers) -> torch.Tensor:
        """Some rows of an output that has one for each token, on the device."""
        if name in self._pieced.outputs:
            return torch.from_numpy(self._pieced.outputs[name][rows]).to(self.device.place)
        numbers: Any = np.arange(1, len(batch.tokens) + 1)
        values = self.interpreter.ports.kept(name, batch)
        places = torch.from_numpy(self._as_given(name, numbers)[rows] - 1).to(values.device)
        return values[places].masked_fill_(places[:, None] < 0, 0)

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        if not all(0 <= page < self.pools[pool].pages for page in (source, target)):
            raise ValueError("a page is out of range")
        with self._on_device():
            for pages in self._pages(pool):
                pages[target] = pages[source]

    def read_page(self, page: int, out: Bytes, pool: int = 0) -> None:
        with self._on_device():
            for part, place in self._page_parts(page, pool, out):
                place.copy_(part)

    def write_page(self, page: int, data: Bytes, pool: int = 0) -> None:
        with self._on_device():
            for part, place in self._page_parts(page, pool, data):
                part.copy_(place)

    def describe(self) -> str:
        plan, threads = self.plan, sum(len(team.workers) for team in self.plan.host.teams)
        facts = [f"{plan.card.name} ({size_text(plan.total)})", plan.placement()]
        if not plan.is_whole:
            cpu = f"{plan.host.kernels.name}, {threads} thread" + "s" * (threads > 1)
            facts.append(f"{size_text(plan.host_bytes)} of experts on the host ({cpu})")
        return ", ".join([*facts, context_text(plan.context, plan.capacity), *self._outlook])

    def calibrate(self) -> None:
        """Repeats the load's timings of the link and the CPU. It overwrites the first pages."""
        with self._on_device():
            self._warm_up()

    def close(self) -> None:
        # Host memory must outlive its pinning, and device memory must go before the device.
        experts = self._interpreter and self._interpreter.experts
        if experts:
            experts.residency.save()
        host = experts and experts.host
        if self._late:
            self._late.close()
        self._late = None
        self._interpreter, self._buckets, experts = None, {}, None
        self.device.close()
        del host

    def _interpret(
        self, store: WeightStore, progress: Progress | None, counts_file: Path | None
    ) -> Interpreter:
        return Interpreter(self.plan, self.device, store, progress, counts_file)

    def _pages(self, pool: int) -> list[torch.Tensor]:
        """Every part of a pool, as `[page, byte]`."""
        if pool == len(self.pools):
            return [*self.interpreter.state_slots(), torch.from_numpy(self._journals.slots)]
        tokens = () if pool else map(torch.from_numpy, self._tables.pages)
        return [*self.interpreter.cache_pages(pool), *tokens]

    def _page_parts(
        self, page: int, pool: int, image: Bytes
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each part of a page on the device, with its place in `image`."""
        parts = [pages[page] for pages in self._pages(pool)]
        *places, _ = np.split(image, np.cumsum(list(map(len, parts)), dtype=int))
        return zip(parts, map(torch.from_numpy, places), strict=True)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with self._in_use, self.device.active():
                yield
        except torch.OutOfMemoryError:
            raise ModelError(
                f"the GPU ran out of memory short of the planned {size_text(self.plan.total)}; "
                "another program may have taken some, and --gpu-memory sets a lower limit"
            ) from None
        except MemoryError:
            raise ModelError("the system refused memory for the model's weights") from None

    def _warm_up(self) -> None:
        """Compiles the usual kernels, records the smallest bucket and times the experts."""

        recordings = dict[int, dict[Shape, Bucket]]()

        def step(rows: int, seed: int = 0) -> float:
            random = np.random.default_rng(seed)
            tokens = random.integers(self.vocab_size, size=rows, dtype=np.int32)
            pages = np.arange(pages_for(rows), dtype=np.int32)[None]
            offsets = np.array([0, rows], np.int32)
            inputs = {
                name: random.standard_normal((rows, target.width), np.float32)
                for name, target in self.plan.spec.inputs.items()
            }
            batch = Batch(tokens, offsets, offsets[:1], pages, offsets[:1], inputs=inputs)
            start = time.perf_counter()
            outcome_of(self._looked_up_step, batch)  # a read that fails here is no request's
            return time.perf_counter() - start

        def prefill(most: int) -> None:
            step(min(most, self.plan.short_chunk))

        def decode(seed: int) -> float:
            """A recording keeps its number of fetched experts, so each number has its own."""
            assert experts
            self._buckets = recordings.setdefault(experts.fetched, {})
            if not self._buckets:
                step(1)
            return step(1, seed)

        if experts := self.interpreter.experts:
            experts.calibrate(prefill, decode)
            self._buckets = recordings.get(experts.fetched, self._buckets)
        step(1)
        if experts:
            experts.residency.start_counting()

    def _sent(self, batch: Batch, places: Integers) -> list[Inputs]:
        """Copies a batch to the device, for a step that is not recorded."""
        rows, outputs = len(batch.tokens), len(batch.outputs)
        table, pools = pages_for(int(places[0].max()) + 1), len(self.pools)
        layout = Layout(rows, len(batch.past), outputs, table, pools)
        block = np.zeros(layout.size, np.int32)
        layout.write(batch, places, block)
        longest, on_device = int(np.diff(batch.offsets).max()), torch.from_numpy(block)
        steps = layout.inputs(on_device.to(self.device.place), longest, spans_of(batch))
        self.interpreter.ports.write(batch, rows)
        return steps

    def _run_padded(self, batch: Batch, places: Integers, shape: Shape, results: int) -> Floats:
        bucket = self._buckets.pop(shape, None) or Bucket(shape, self.plan, self.device)
        self._buckets[shape], interpreter = bucket, self.interpreter
        if len(self._buckets) > MAX_RECORDINGS:
            del self._buckets[next(iter(self._buckets))]
        bucket.stage(batch, places)
        interpreter.ports.write(batch, shape.rows)
        live = (len(batch.tokens), len(batch.past))
        if bucket.streams:
            return self._run_pieces(bucket, live, results)
        padded = shape.sequences if self.plan.spec.head.x.buffer.on_outputs else shape.rows
        has_head = padded <= self.plan.logit_rows

        def work(live: tuple[int, int] | None = None) -> None:
            bucket.send()
            self.interpreter.run_body(bucket.steps, live)
            if has_head:
                self.interpreter.run_head(0, padded)

        # Kernels cannot be compiled during a recording, so the first such step is run as it is.
        if not bucket.replay:
            work(live)
        else:
            bucket.replay()
            if interpreter.experts:
                interpreter.experts.answer_all(live)
        # While the head runs. Any sooner, taking pinned memory might wait for the device for ever.
        out = self.device.landing(results * has_head, self._result_width)
        self.device.download(out, interpreter.results[: len(out)])
        logits = out.numpy()
        self.device.synchronize()
        if not bucket.replay and self.device.can_record:
            bucket.replay = self.device.record(work)
        return logits if has_head else self._read_results(results)

    def _run_pieces(self, bucket: Bucket, live: tuple[int, int], results: int) -> Floats:
        """Replays all that lies between the experts, whose streamed share changes."""
        run, pieces = partial(self.interpreter.run_body, bucket.steps), self.plan.spec.pieces
        bucket.send()
        for piece in pieces:
            bucket.pieces.get(piece, partial(run, live, piece))()
        out = self._read_results(results)
        if not bucket.pieces and self.device.can_record:
            fixed = (piece for piece, is_fixed in pieces.items() if is_fixed)
            bucket.pieces = {p: self.device.record_piece(partial(run, None, p)) for p in fixed}
        return out

    def _read_results(self, count: int) -> Floats:
        """Runs the head. A few rows are handed over in the pinned memory that they came to."""
        piece = self.device.landing(min(count, self.plan.logit_rows), self._result_width)
        whole = piece if count == len(piece) else torch.empty(count, self._result_width)
        for first in range(0, count, self.plan.logit_rows):
            rows = min(len(piece), count - first)
            self.interpreter.run_head(first, rows)
            self.device.download(piece[:rows], self.interpreter.results[:rows])
            self.device.synchronize()
            if whole is not piece:
                whole.numpy()[first : first + rows] = piece.numpy()[:rows]
        self.device.synchronize()
        return whole.numpy()
