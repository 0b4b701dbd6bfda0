"""Answers a step's ops when they ask for their experts.

No expert is skipped or replaced, so the logits are those of a model loaded whole. The one exception
is an expert that cannot be read, and the sequences that picked it then fail.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from runtime import _native
from runtime.backends.common.late.cache import ExpertCache, Layer
from runtime.backends.common.late.guess import EarlyRouter, early_routers
from runtime.backends.common.late.room import SlotClass, Stacks
from runtime.backends.common.late.slots import Numbers
from runtime.backends.common.readers import Job
from runtime.backends.common.store import WeightStore
from runtime.graph import Batch, Graph
from runtime.graph.backend import LOADING_EXPERTS, PartlyFailedError
from runtime.graph.weight import Floats
from runtime.interrupts import ALL_SIGNALS, DeferredInterrupt
from runtime.progress import Progress

_SCAN_SHARE = 0.75  # of a layer's experts: a step that picks as many will want all of the next's
_MAX_GUESSED_ROWS = 16
_LONG_STEP = 256  # rows, from which a step can be given up at every layer


@dataclass
class _Step:
    """What the ops of the step in progress share."""

    number: int = 0
    on_loading: Progress | None = None
    abandoned: BaseException | None = None
    # A handler would run as an op calls Python, and its exception would unwind the pool's job.
    signals: DeferredInterrupt = field(default_factory=DeferredInterrupt)
    # Whether the rows are among the outputs, the rows, and why they failed.
    failures: list[tuple[bool, list[int], BaseException]] = field(default_factory=list)
    # Who took which experts from their files, with its choices.
    loans: list[tuple["_Shard", list[int], Floats]] = field(default_factory=list)


@dataclass
class _Shard:
    """The calls come from the pool's threads, and must not raise."""

    cache: ExpertCache
    step: _Step
    layer: Layer
    phase: int
    on_outputs: bool
    choices: Floats  # [row][choice], in the op's own memory
    leads: bool  # among the shards of its phase and layer
    guess: tuple[EarlyRouter, Floats] | None  # with the op's input
    rows: int = 0
    jobs: dict[int, Job] = field(default_factory=dict)

    def request(self, rows: int) -> tuple[list[int], list[int]]:
        """The experts that are yet to come, and those that are lent."""
        self.rows = rows
        if not self.step.abandoned:
            try:
                lent = self._fetch()
                # An op waits only if an expert is late, and only its wait can see a signal.
                return list(self.jobs) or [self.layer.count] * (rows >= _LONG_STEP), lent
            except BaseException as error:
                self.step.abandoned = error
        self.choices[:rows] = -1
        return [], []

    def wait(self) -> bool:
        choices = self.choices[: self.rows]
        try:
            if not self.jobs:
                self._report()
            failed = self.cache.wait(self.layer, self.jobs, self._report)
        except BaseException as error:
            self.step.abandoned, choices[:] = error, -1
            return True
        for expert, problem in failed.items():
            rows, places = (choices == expert).nonzero()
            self.step.failures.append((self.on_outputs, rows.tolist(), problem))
            choices[rows, places] = -1
        return bool(failed)

    def _fetch(self) -> list[int]:
        cache, layer = self.cache, self.layer
        choices = self.choices[: self.rows]
        # In plain Python, which for a token is several times faster than numpy from a cold cache.
        picked = sorted(int(e) for e in set(choices.ravel().tolist()) if 0 <= e < layer.count)
        is_scan = self.rows > 1 and len(picked) >= _SCAN_SHARE * len(layer.own)
        lent, others = cache.lend(layer, picked, self.step.number)
        if lent:
            self.step.loans.append((self, lent, choices.copy()))
        self.jobs = cache.fetch(layer, others, (self.step.number, self.phase), is_scan)
        if self.leads:
            cache.note_picks(layer, choices)
            self._fetch_ahead(is_scan)
        return lent

    def _fetch_ahead(self, is_scan: bool) -> None:
        cache, layer = self.cache, self.layer
        for following in cache.layers[layer.index + 1 : layer.index + 2]:
            if is_scan:
                cache.fetch_ahead(following, following.own, is_scan)
            elif self.guess and self.guess[0].count == following.count:
                router, inputs = self.guess
                guessed = router.picks(inputs[: min(self.rows, _MAX_GUESSED_ROWS)])
                cache.fetch_ahead(following, guessed[following.is_own[guessed]], is_scan)

    def _report(self) -> None:
        if self.step.abandoned:
            raise self.step.abandoned
        self.step.signals.deliver()
        if report := self.step.on_loading:
            report(LOADING_EXPERTS, *self.cache.state()[:2])


class LateExperts:
    """Make it before any of the layers' stacks is given a place in the store."""

    def __init__(
        self,
        store: WeightStore,
        graph: Graph,
        layers: Sequence[Stacks],
        classes: Sequence[SlotClass],
    ) -> None:
        self.cache = ExpertCache(store, layers, classes)
        self._layer_of = {part: layer for layer in self.cache.layers for part in layer.stacks}
        self._routers = early_routers(graph.ops) if classes else {}
        self._step = _Step()
        self._asking: list[tuple[Layer, _native.ExpertSupply]] = []
        self._led: set[tuple[int, Layer]] = set()
        weakref.finalize(self, store.readers.stop)

    def __contains__(self, part: object) -> bool:
        return part in self._layer_of

    @property
    def is_complete(self) -> bool:
        """Whether every expert is in its own place."""
        if self._asking:
            for layer, supply in self._asking:
                if self.cache.is_complete(layer):
                    supply.complete()
            self._asking = [pair for pair in self._asking if not self.cache.is_complete(pair[0])]
        return not self._asking

    def wrap(
        self,
        op: _native.Experts,
        stacks: Stacks,
        phase: int,
        on_outputs: bool,
        routes: _native.Activations,
        inputs: _native.Activations,
    ) -> _native.LateExperts:
        """One shard's op. Those of a `phase` may run side by side. Slots need inputs as floats."""
        layer, view = self._layer_of[stacks[0]], _native.float_view(routes)
        router = self._routers.get(stacks[-1].weight)
        guess = (router, _native.float_view(inputs)) if router else None
        choices, leads = view[:, : view.shape[1] // 2], (phase, layer) not in self._led
        self._led.add((phase, layer))
        shard = _Shard(self.cache, self._step, layer, phase, on_outputs, choices, leads, guess)
        self._asking.append((layer, supply := _native.ExpertSupply(shard.request, shard.wait)))
        return _native.LateExperts(op, supply)

    def leave_out(self, stacks: Stacks, experts: Numbers) -> None:
        self.cache.leave_out(self._layer_of[stacks[0]], experts)

    def start(self, in_background: bool, progress: Progress | None) -> None:
        """Fills the experts' memory."""
        if in_background:
            self.cache.fill_in_background()
        else:
            self.cache.fill(progress)

    @contextmanager
    def step(self, on_loading: Progress | None) -> Iterator[None]:
        """`on_loading` is called if the step is slowed, and what it raises ends the step."""
        step = self._step
        step.number, step.on_loading, step.failures = step.number + 1, on_loading, []
        step.signals = DeferredInterrupt(ALL_SIGNALS)
        try:
            with step.signals, self.cache.readers.giving_way(), self.cache.lending():
                yield
                self._check_loans()
            if on_loading and step.loans:
                on_loading(LOADING_EXPERTS, *self.cache.state()[:2])
            if step.abandoned:
                raise step.abandoned
        finally:
            step.abandoned, step.on_loading, step.loans = None, None, []

    def checked(self, batch: Batch, results: Floats, order: Numbers | None = None) -> Floats:
        """The latest step's results, unless some of its sequences lacked an expert.

        `order` has the batch's row for each that the ops saw, if those were moved.
        """
        failures, self._step.failures = self._step.failures, []
        errors: dict[int, BaseException] = {}
        for on_outputs, rows, error in failures:
            tokens = batch.outputs[rows] if on_outputs else rows if order is None else order[rows]
            sequences = batch.offsets.searchsorted(tokens, side="right") - 1
            errors = dict.fromkeys(sequences.tolist(), error) | errors
        if errors:
            raise PartlyFailedError(errors, results)
        return results

    def close(self) -> None:
        self.cache.close()

    def _check_loans(self) -> None:
        if not self._step.loans or self.cache.mappings.are_sound():
            return
        for shard, experts, choices in self._step.loans:
            for expert in experts:
                if error := shard.layer.lender.fault_of(expert):
                    rows = (choices == expert).nonzero()[0].tolist()
                    self._step.failures.append((shard.on_outputs, rows, error))
