"""What the engine needs from anything that runs a graph."""

from typing import Protocol, runtime_checkable

from runtime.graph.batch import Batch
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress

MAX_SEQUENCES = 16  # that run at once, by default


class Backend(Protocol):
    """Calls must not overlap, though they may come from any thread."""

    vocab_size: int
    chunk: int  # most rows in one batch
    context: int  # most tokens in one sequence
    page_size: int
    page_count: int  # enough for one sequence or more; only those that are used take memory
    state_count: int  # slots for the states of recurrent layers; 0 if the model has none

    def step(self, batch: Batch) -> Floats:
        """Caches the batch's tokens and returns new `[len(batch.outputs), vocab_size]` logits.

        The caller may then reuse the batch's arrays.
        """

    def copy_page(self, source: int, target: int) -> None:
        """Copies one cache page in every layer, for sequences that diverge inside it."""

    def describe(self) -> str:
        """One line: instruction set, threads, nodes, context and memory."""

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""


@runtime_checkable
class PortablePages(Protocol):
    """A back end whose pages can be kept on disk. Without these members it has no disk cache."""

    page_bytes: int
    numerics: str  # all that a page's bytes depend on, besides the model, the code and the tokens

    def read_page(self, page: int, out: Bytes) -> None:
        """Copies out one page of every layer. Unlike other calls, this may overlap a step."""

    def write_page(self, page: int, data: Bytes) -> None:
        """Puts back what `read_page` gave, in this process or in another."""


@runtime_checkable
class LoadsLate(Protocol):
    """A back end whose steps may stop to load weights."""

    on_loading: Progress | None  # told of all the late weights; what it raises ends the step
