"""The back end that rank 0's engine sees, and the loop that the other ranks run.

A batch goes from rank 0 to rank 1, which embeds it, and on round the ring. Each stage's result is
the next one's input. Every rank caches its own layers, under the same page numbers,
and takes the page tables of the pools that it has.

A step waits only for the pieces that have outputs, so a long prompt keeps every stage busy from one
step to the next. Pieces and page copies stay in order, so the cache is as if each step had ended.
After a read has failed, steps wait for all their pieces until a cache's worth of rows has passed.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import numpy as np

from runtime._native import MAX_DRAFTED
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pieces import in_pieces, sequence_at
from runtime.backends.common.pools import pool_number, shared_pools
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.plan import rows_to_fill_experts
from runtime.backends.devices import open_backend
from runtime.backends.pipeline.ranks import Ranks
from runtime.errors import ModelError
from runtime.graph import Batch, Graph
from runtime.graph.backend import (
    Backend,
    LoadsLate,
    LoadState,
    PartlyFailedError,
    Pool,
    SpoiledCacheError,
    load_state,
)
from runtime.graph.passes.stages import RESIDUAL, cut_graph, outline
from runtime.graph.weight import Floats
from runtime.machine import read_machine
from runtime.progress import Progress

if TYPE_CHECKING:
    from runtime.backends.pipeline.link import Message
    from runtime.backends.pipeline.ring import Ring

_MIN_ROWS = 256  # in a piece; the CPU's kernels lose little down to here
_SIZES = ("chunk", "context", "state_count")


def open_pipeline(
    graph: Graph, ranks: Ranks, options: BackendOptions, progress: Progress | None
) -> PipelineBackend:
    """Only rank 0 returns. Any other works until that one closes, and then raises SystemExit."""
    from runtime.backends.pipeline.ring import Ring

    with ExitStack() as cleanup:
        ring = cleanup.enter_context(closing(Ring(ranks)))
        stage = cleanup.enter_context(closing(_load_stage(graph, ranks, ring, progress, options)))
        sizes = {name: getattr(stage, name) for name in _SIZES}
        piece = options.chunk or _shortest_piece(graph, stage)
        facts = {"pools": stage.pools, "piece": piece, "description": stage.describe()}
        stages = ring.gather(sizes | facts)
        if ranks.own:
            _follow(ring, stage, shared_pools(s["pools"] for s in stages), ranks)
            raise SystemExit(0)
        cleanup.pop_all()
        return PipelineBackend(ring, stage, stages)


class PipelineBackend:
    """Implements `Backend`, and owns the ring and the last stage."""

    def __init__(self, ring: Ring, last: Backend, stages: list[Message]) -> None:
        self.ring = ring
        self.on_loading: Progress | None = None
        self.vocab_size, self.page_size = last.vocab_size, last.page_size
        # A stage with no recurrent layer has no states, and so sets no limit on them.
        least = {name: min(filter(None, (s[name] for s in stages)), default=0) for name in _SIZES}
        self.context, self.pools = least["context"], shared_pools(s["pools"] for s in stages)
        self.chunk, self.state_count = least["chunk"], least["state_count"]
        self._piece_rows = min(self.chunk, max(stage["piece"] for stage in stages))
        self.max_drafted = min(MAX_DRAFTED, self._piece_rows)  # guesses go in one piece
        self._max_under_way = len(stages)
        self._under_way = 0  # pieces that have been sent and have not come back
        self._steps = 0
        self._wary_rows = 0  # until a step may again return before its pieces
        self._last = last
        self._descriptions = [stage["description"] for stage in stages]
        self._copies: list[tuple[int, int, int]] = []  # which go round with the next piece
        self._closed = False
        self._busy = threading.Lock()
        self._process = os.getpid()
        atexit.register(self.close)  # or the others would take the program's end for a loss

    def step(self, batch: Batch) -> Floats:
        with self._busy:
            if self._closed:
                raise ValueError("the model is closed")
            if (np.diff(batch.outputs, prepend=0, append=len(batch.tokens) - 1) < 0).any():
                raise ValueError("an output row is out of range or of order")
            if isinstance(self._last, LoadsLate):
                self._last.on_loading = self.on_loading
            self._steps, start = self._steps + 1, 0
            for piece in in_pieces(batch, self._piece_rows):
                arrays = {field.name: getattr(piece, field.name) for field in fields(piece)}
                origin = [self._steps, sequence_at(batch, start)]
                self.ring.send(arrays | {"copies": self._copies, "origin": origin, "spoiled": []})
                self._copies, start = [], start + len(piece.tokens)
                self._under_way += 1
            logits, done = np.empty((len(batch.outputs), self.vocab_size), np.float32), 0
            errors: dict[int, BaseException] = {}
            while done < len(logits) or self._under_way > self._may_be_under_way:
                rows = self._finish_piece(errors)
                logits[done : done + len(rows)] = rows
                done += len(rows)
            self._wary_rows -= len(batch.tokens)
            if errors:
                raise PartlyFailedError(errors, logits)
            return logits

    def load_state(self) -> LoadState:
        """Of this rank's stage."""
        return load_state(self._last)

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        self._copies.append((int(source), int(target), pool))

    def describe(self) -> str:
        stages = (f"rank {rank}: {text}" for rank, text in enumerate(self._descriptions))
        return f"{len(self._descriptions)} ranks, context {self.context} ({'; '.join(stages)})"

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child's exit must not end its parent's ring
            return
        with self._busy:
            if self._closed:
                return
            self._closed = True
            atexit.unregister(self.close)
            self.ring.on_loss = None
            with closing(self.ring), closing(self._last), suppress(ModelError):
                self.ring.send({"stop": True})
                while "stop" not in self.ring.receive():
                    pass

    @property
    def _may_be_under_way(self) -> int:
        return 0 if self._wary_rows > 0 else self._max_under_way

    def _finish_piece(self, errors: dict[int, BaseException]) -> Floats:
        """The oldest piece's logits. A failure drops the rest, or the next step would get them.

        `errors` gains the sequences that lacked some weights, unless their step has returned.
        """
        result = _run(self._last, self.pools, message := self._receive(), 0)
        if isinstance(result, str):
            failure = ModelError(result)
        else:
            (step, first), spoiled = message["origin"], message["spoiled"]
            if spoiled:
                self._wary_rows = self.pools[0].pages * self.page_size
            if step == self._steps or not spoiled:
                errors.update((first + sequence, ModelError(text)) for sequence, text in spoiled)
                return result
            failure = SpoiledCacheError(spoiled[0][1])
        while self._under_way:
            self._receive()
        raise failure

    def _receive(self) -> Message:
        message = self.ring.receive()
        self._under_way -= 1
        return message


def _load_stage(
    graph: Graph, ranks: Ranks, ring: Ring, progress: Progress | None, options: BackendOptions
) -> Backend:
    machine = options.limited(ranks.share_of(read_machine()))
    facts = {"memory": machine.available_memory, "sequences": options.max_sequences}
    hosts = ring.gather(facts | {"model": f"{outline(graph)} {graph.lookbacks}"})
    if others := [rank for rank, host in enumerate(hosts) if host["model"] != hosts[0]["model"]]:
        with suppress(ModelError):
            ring.gather({})  # nobody leaves before all know why
        differing = "model, precision or adapter than rank 0, or differs in --all-rows"
        raise ModelError(f"rank {others[0]} has another {differing}")
    stages = cut_graph(graph, [host["memory"] for host in (*hosts[1:], hosts[0])])
    threads = options.threads or max(1, machine.usable_threads // ranks.on_this_host)

    def report(label: str, done: int, total: int) -> None:
        ring.check()
        if progress:
            progress(label, done, total)

    options = replace(
        options, threads=threads, machine=machine, max_sequences=hosts[0]["sequences"]
    )
    return open_backend(stages[ranks.stage], options, report)


def _shortest_piece(graph: Graph, stage: Backend) -> int:
    """Short pieces leave stages idle for less, but a GPU streams its experts for each."""
    if not isinstance(stage, CpuBackend):
        return stage.chunk
    return max(_MIN_ROWS, round(rows_to_fill_experts(graph)))


def _follow(ring: Ring, stage: Backend, pools: Sequence[Pool], ranks: Ranks) -> None:
    while "stop" not in (message := ring.receive()):
        result = _run(stage, pools, message, ranks.own)
        if isinstance(result, str):
            message = {"failure": result}
        else:
            message |= {"embedded": None, "embeddings": None, RESIDUAL: result}
        ring.send(message)
    # Rank 0 leaves once this has gone all the way round. Until then, leaving would be a loss.
    with suppress(ModelError):
        ring.send(message)
        ring.receive()


def _run(stage: Backend, pools: Sequence[Pool], message: Message, rank: int) -> Floats | str:
    """A piece's result, or what went wrong with it here or in an earlier stage."""
    if "failure" in message:
        return str(message["failure"])
    try:
        own = [pool_number(pools, pool.window) for pool in stage.pools]
        for source, target, pool in message["copies"]:
            if pool in own:
                stage.copy_page(source, target, own.index(pool))
        batch = Batch(**{field.name: message[field.name] for field in fields(Batch)})
        if batch.pages.ndim == 3:
            batch = replace(batch, pages=batch.pages[own])
        if RESIDUAL in message:
            batch = replace(batch, inputs={RESIDUAL: message[RESIDUAL]})
        return stage.step(batch)
    except PartlyFailedError as partly:
        message["spoiled"] += [[at, f"rank {rank}: {error}"] for at, error in partly.errors.items()]
        return partly.results
    except (ModelError, ValueError) as error:
        return f"rank {rank}: {error}"
