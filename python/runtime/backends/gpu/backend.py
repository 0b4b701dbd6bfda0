"""The hybrid back end."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from runtime import _native
from runtime.backends.common.ngrams import NgramInputs
from runtime.backends.common.pools import context_text, pages_for
from runtime.backends.common.store import WeightStore
from runtime.backends.cpu.plan import size_text
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.inputs import (
    Integers,
    Layout,
    drafts_as_decodes,
    locate,
    padding_batch,
    with_states,
)
from runtime.backends.gpu.interpreter import Interpreter
from runtime.backends.gpu.plan import HybridPlan
from runtime.errors import ModelError
from runtime.graph import Batch
from runtime.graph.backend import Pool
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress

_SHORTEST_REACH = 2048  # tokens; where tables cost by their width, each doubling is recorded anew


class _Bucket:
    """Decode steps of up to `rows` sequences, padded to that and replayed from one recording."""

    def __init__(
        self, rows: int, table: int, pools: Sequence[Pool], state_count: int, device: Device
    ) -> None:
        self.rows = rows
        self.layout = Layout(rows, rows, rows, table, len(pools))
        self.staged = device.shared(self.layout.size, dtype=torch.int32)
        self.block = self.staged.to(device.place, copy=True)
        self.replay: Callable[[], None] | None = None
        self._array = self.staged.numpy()
        self._padding = padding_batch(rows, [pool.pages for pool in pools], state_count)
        with_spares = [pool._replace(pages=pool.pages + 1) for pool in pools]
        self._padding_places = locate(self._padding, 1, with_spares)

    def stage(self, batch: Batch, places: Integers) -> None:
        if len(batch.tokens) < self.rows:
            self.layout.write(self._padding, self._padding_places, self._array)
        self.layout.write(batch, places, self._array)


class HybridBackend:
    """Implements `Backend` and `PortablePages`, and owns the device."""

    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        progress: Progress | None = None,
        store: WeightStore | None = None,
    ) -> None:
        """Stages of one model, planned for the same teams, share a pool by sharing a store."""
        self.plan, self.device = plan, device
        self.vocab_size = plan.vocab_size
        self._ngrams = NgramInputs(plan.graph.inputs.values())
        self.chunk = plan.chunk
        self.context = plan.context
        self.page_size = _native.PAGE_TOKENS
        self.pools: Sequence[Pool] = plan.pools
        self.state_count = plan.state_count
        self.numerics = (
            f"{plan.card.name}, torch {torch.__version__}, {plan.host.kernels.name}, "
            f"{plan.host.shards}, {plan.host.cache_type.name}"
        )
        self._result_width = plan.spec.head.width
        self._interpreter: Interpreter | None = None
        self._buckets: dict[tuple[int, int], _Bucket] = {}  # by rows, and by reach if that counts
        self._in_use = threading.RLock()  # `read_page` waits for a step
        try:
            plan.check()
            with self._on_device():
                store = store or WeightStore(plan.host.machine, plan.host.teams)
                self._interpreter = Interpreter(plan, device, store, progress)
                self._logits = device.shared(
                    plan.logit_rows, self._result_width, dtype=torch.float32
                )
                self._warm_up()
                parts = map(self.interpreter.cache_pages, range(len(self.pools)))
                self.page_bytes: Sequence[int] = [sum(p.shape[1] for p in pool) for pool in parts]
        except BaseException:
            self.close()
            raise

    @property
    def interpreter(self) -> Interpreter:
        if self._interpreter is None:
            raise ValueError("the model is closed")
        return self._interpreter

    def step(self, batch: Batch) -> Floats:
        with self._ngrams.added_to(batch) as whole:
            return self._step(whole)

    def _step(self, batch: Batch) -> Floats:
        experts = self.interpreter.experts
        places = locate(batch, self.vocab_size, self.pools)
        rows, outputs = len(batch.tokens), len(batch.outputs)
        if max(rows, outputs) > self.chunk:
            raise ValueError("the batch has more rows than the chunk size")
        if int(places[0].max()) >= self.pools[0].pages * self.page_size:
            raise ValueError("a sequence is longer than the context")
        if self.state_count:  # its rows must be taken in turn
            batch = with_states(batch, self.state_count)
        else:
            batch = drafts_as_decodes(batch, places)
        decodes = rows == len(batch.past) and batch.outputs.tolist() == list(range(rows))
        decodes &= self.interpreter.ports.can_replay(batch)
        run = self._decode if decodes and rows <= self.plan.logit_rows else self._run
        results = outputs if self.plan.spec.head.x.buffer.on_outputs else rows
        logits = np.empty((results, self._result_width), np.float32)
        with self._on_device(), experts.step(rows, outputs) if experts else nullcontext():
            run(batch, places, logits)
        return logits

    def output(self, name: str, batch: Batch) -> Floats:
        """One of the graph's later outputs, for the batch of the latest step."""
        with self._on_device():
            return self.interpreter.ports.read(name, batch)

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        if not all(0 <= page < self.pools[pool].pages for page in (source, target)):
            raise ValueError("a page is out of range")
        with self._on_device():
            self.interpreter.copy_page(source, target, pool)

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
        return ", ".join([*facts, context_text(plan.context, plan.capacity)])

    def close(self) -> None:
        # Host memory must outlive its pinning, and device memory must go before the device.
        experts = self._interpreter and self._interpreter.experts
        host = experts and experts.host
        self._interpreter, self._buckets, experts = None, {}, None
        self.device.close()
        del host

    def _page_parts(
        self, page: int, pool: int, image: Bytes
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each part of a page on the device, with its place in `image`."""
        parts = [pages[page] for pages in self.interpreter.cache_pages(pool)]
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

        def step(batch: Batch) -> None:
            draw = np.random.default_rng(0).standard_normal
            inputs = {
                name: draw((len(batch.tokens), rows.width), np.float32)
                for name, rows in self.plan.spec.inputs.items()
            }
            self.step(replace(batch, inputs=inputs))

        def prefill(most: int) -> int:
            rows = min(most, self.chunk)
            tokens = np.random.default_rng(0).integers(self.vocab_size, size=rows, dtype=np.int32)
            pages = np.arange(pages_for(rows), dtype=np.int32)[None]
            offsets = np.array([0, rows], np.int32)
            step(Batch(tokens, offsets, offsets[:1], pages, offsets[:1]))
            return rows

        step(padding_batch(1, [0] * len(self.pools)))
        if self.interpreter.experts:
            self.interpreter.experts.calibrate(prefill)

    def _run(self, batch: Batch, places: Integers, logits: Floats) -> None:
        rows, piece = len(batch.tokens), self.plan.logit_rows
        table, pools = pages_for(int(places[0].max()) + 1), len(self.pools)
        layout = Layout(rows, len(batch.past), len(batch.outputs), table, pools)
        block = np.zeros(layout.size, np.int32)
        layout.write(batch, places, block)
        longest = int(np.diff(batch.offsets).max())
        steps = layout.inputs(torch.from_numpy(block).to(self.device.place), longest)
        self.interpreter.ports.write(batch, rows)
        self.interpreter.run_body(steps, rows)
        for first in range(0, len(logits), piece):
            self._fetch_logits(first, min(piece, len(logits) - first))
            self._read_logits(logits[first : first + piece])
        self.device.synchronize()

    def _decode(self, batch: Batch, places: Integers, logits: Floats) -> None:
        rows = len(batch.tokens)
        size = min(1 << (rows - 1).bit_length(), self.plan.logit_rows)
        reach = max(_SHORTEST_REACH, 1 << int(places[0].max()).bit_length())
        if (key := (size, reach * self.plan.spec.reads_whole_tables)) not in self._buckets:
            table = min(self.pools[0].pages, pages_for(key[1]) or self.pools[0].pages)
            self._buckets[key] = _Bucket(size, table, self.pools, self.state_count, self.device)
        bucket = self._buckets[key]
        bucket.stage(batch, places)
        self.interpreter.ports.write(batch, size)
        if bucket.replay:
            bucket.replay()
            if self.interpreter.experts:
                self.interpreter.experts.answer_all(rows)
            self._read_logits(logits)
            return

        def work(live: int | None = None) -> None:
            bucket.block.copy_(bucket.staged, non_blocking=True)
            self.interpreter.run_body(bucket.layout.inputs(bucket.block, 1), live)
            self._fetch_logits(0, size)

        # Kernels cannot be compiled during a recording, so the first such step is run as it is.
        work(rows)
        self._read_logits(logits)
        if self.device.can_record:
            bucket.replay = self.device.record(work)

    def _fetch_logits(self, first: int, count: int) -> None:
        self._logits[:count].copy_(self.interpreter.run_head(first, count), non_blocking=True)

    def _read_logits(self, out: Floats) -> None:
        self.device.synchronize()
        np.multiply(self._logits.numpy()[: len(out)], self.plan.spec.result_scale, out=out)
