"""What the engine needs from anything that runs a graph."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from runtime import _native
from runtime.errors import ModelError
from runtime.graph.batch import Batch
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress

MAX_SEQUENCES = 16  # that run at once, by default

LOADING_EXPERTS = "Loading experts"  # the label of that progress

MAX_DRAFT = 31  # guesses of one sequence in a step
_RIVALS = 32


class Pool(NamedTuple):
    """The pages of one kind of cache. A page's number means the same tokens in all its layers."""

    window: int  # a token sees only this many, itself included; 0 if it sees all
    pages: int
    # If set, some layers skip early rows, and a text needs theirs only this far before its first
    # read position.
    lookback: int = 0

    def pages_behind(self, page_size: int) -> int:
        """That the first token of a page sees, through a window."""
        return -(-(self.window - 1) // page_size)

    def pages_per_sequence(self, page_size: int) -> int:
        """A step through a window needs this many for each sequence, and a chunk's besides."""
        return self.pages_behind(page_size) + 2

    def slots_seen(self, length: int, page_size: int) -> range:
        """Those of a page table that the token after `length` others needs, through a window."""
        return range(max(0, length - self.window + 1) // page_size, -(-length // page_size))

    def serves_from(self, first_read: int, start: int, stop: int) -> int:
        """The least first read position that can use these tokens' rows, computed for this one."""
        is_whole = not self.lookback or first_read - start < self.window
        return 0 if is_whole else min(first_read, stop + self.lookback)


class PagedCache(Protocol):
    page_size: int
    pools: Sequence[Pool]  # the first has no window and holds `context` tokens or more
    state_count: int  # slots for the states of recurrent layers; 0 if the model has none

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        """Copies one page in every layer of a pool, for sequences that diverge inside it."""


class Backend(PagedCache, Protocol):
    """Calls must not overlap, though they may come from any thread."""

    vocab_size: int
    chunk: int  # most rows in one batch
    context: int  # most tokens in one sequence

    def step(self, batch: Batch) -> Floats:
        """Caches the batch's tokens and returns new `[len(batch.outputs), vocab_size]` logits.

        The caller may then reuse the batch's arrays.
        """

    def describe(self) -> str:
        """One line: instruction set, threads, nodes, context and memory."""

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""


@runtime_checkable
class PortablePages(PagedCache, Protocol):
    """A back end whose pages can be kept on disk. Without these members it has no disk cache.

    Recurrent states count as one more pool, the last, with a page for each slot.
    """

    page_bytes: Sequence[int]  # for each pool
    numerics: str  # all that a page's bytes depend on, besides the model, the code and the tokens

    def read_page(self, page: int, out: Bytes, pool: int = 0) -> None:
        """Copies out one page of a pool's layers. Unlike other calls, this may overlap a step."""

    def write_page(self, page: int, data: Bytes, pool: int = 0) -> None:
        """Puts back what `read_page` gave, in this process or in another."""


@runtime_checkable
class HasOutputs(Protocol):
    """A back end that keeps a graph's later outputs."""

    def output(self, name: str, batch: Batch) -> Floats:
        """For the batch of the latest step."""


@runtime_checkable
class TakesBack(Protocol):
    """A back end whose recurrent layers heed `Batch.drafted`."""

    max_drafted: int


def max_draft(backend: Backend) -> int:
    """Pages need no taking back: a wrong guess's rows are overwritten."""
    if not backend.state_count:
        return MAX_DRAFT
    return backend.max_drafted if isinstance(backend, TakesBack) else 0


class LoadState(NamedTuple):
    """Of the experts that are loaded after the start."""

    done: int = 0
    total: int = 0
    problem: BaseException | None = None  # the first read that failed
    is_partial: bool = False  # whether others stay on disk


@runtime_checkable
class LoadsLate(Protocol):
    """A back end whose steps may wait for weights."""

    on_loading: Progress | None  # called while one does; what it raises ends the step

    def load_state(self) -> LoadState:
        """Any thread may ask."""


def load_state(backend: Backend) -> LoadState:
    return backend.load_state() if isinstance(backend, LoadsLate) else LoadState()


class PartlyFailedError(ModelError):
    """A step could not read weights that some sequences needed. It did all for the others."""

    def __init__(self, errors: dict[int, BaseException], results: Floats) -> None:
        super().__init__(str(next(iter(errors.values()))))
        self.errors = errors  # by a sequence's place in the batch
        self.results = results


def outcome_of(
    step: Callable[[Batch], Floats], batch: Batch
) -> tuple[Floats, dict[int, BaseException]]:
    """Its results, and the errors of the sequences that failed."""
    try:
        return step(batch), {}
    except PartlyFailedError as partly:
        return partly.results, partly.errors


class SpoiledCacheError(ModelError):
    """A step that had returned turns out to have lacked weights, so no cached page is trusted.

    When the texts are computed again, a read that still fails does so in its own step.
    """


def likeliest(logits: Floats) -> tuple[int, float]:
    """A token, and its probability among the few likeliest."""
    tokens, values = _native.best_logits(logits, _RIVALS)
    best = max(values, default=math.nan)
    if not math.isfinite(best):
        return (tokens or [0])[0], 0.0
    return tokens[values.index(best)], 1 / sum([math.exp(value - best) for value in values])


class Guessed(NamedTuple):
    """For each output of a batch."""

    tokens: list[int]  # the likeliest
    confidences: list[float]  # the probabilities that the head gives those
    seeds: Floats  # for a further guess


class HeadBackend(Protocol):
    """Runs an MTP head on its model's page tables. Its own batches give the seeds as an input."""

    chunk: int  # most rows in one of those
    page_bytes: Sequence[int]  # for each of the model's pools
    numerics: str

    def seeds(self, batch: Batch, rows: list[int]) -> Floats:
        """Of the batch that the model has just computed."""

    def follow(self, batch: Batch, before: Floats) -> None:
        """Stores that batch. `before` has the seed that precedes each of its sequences."""

    def store(self, batch: Batch) -> None:
        """Only caches the batch's rows, which takes no attention and no experts."""

    def guess(self, batch: Batch) -> Guessed: ...
    def copy_page(self, source: int, target: int, pool: int) -> None: ...
    def read_page(self, page: int, out: Bytes, pool: int) -> None: ...
    def write_page(self, page: int, data: Bytes, pool: int) -> None: ...
    def close(self) -> None: ...


class BlockHeadBackend(HeadBackend, Protocol):
    """Runs a head whose row at a position comes from the seed there, and that guesses blocks."""

    block: int  # rows: a sequence's latest token, and then the filler
    filler: int
    window: int

    def note(self, batch: Batch) -> None:
        """Stores the batch that the model has just computed."""

    def blocks(self, batch: Batch) -> tuple[Floats, Floats]:
        """[sequence, place]: logits that follow the best before them, and the chances of those."""
