"""Lays the sequences of one step end to end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.graph import Batch
from runtime.graph.weight import Floats


class Span(NamedTuple):
    """One sequence's part of a step."""

    tokens: list[int]
    past: int
    pages: NDArray[np.int32]
    outputs: int  # how many of its last rows need logits
    drafted: int = 0  # how many of its last tokens are guesses
    states: tuple[int, int] | None = None  # as in a batch
    adapter: int = 0
    embeddings: Floats | None = None  # in place of its first tokens


def build_batch(spans: Sequence[Span]) -> Batch:
    tokens: list[int] = []
    outputs: list[int] = []
    embedded: list[int] = []
    embeddings = []
    offsets = [0]
    for span in spans:
        if span.embeddings is not None:
            embedded += range(len(tokens), len(tokens) + len(span.embeddings))
            embeddings.append(span.embeddings)
        tokens += span.tokens
        offsets.append(len(tokens))
        outputs += range(len(tokens) - span.outputs, len(tokens))
    return Batch(
        tokens=np.array(tokens, np.int32),
        offsets=np.array(offsets, np.int32),
        past=np.array([span.past for span in spans], np.int32),
        pages=_page_tables(spans),
        outputs=np.array(outputs, np.int32),
        states=np.array([span.states for span in spans], np.int32) if spans[0].states else None,
        adapters=np.array([span.adapter for span in spans], np.int32),
        embedded=np.array(embedded, np.int32) if embedded else None,
        embeddings=np.concatenate(embeddings) if embedded else None,
    )


def _page_tables(spans: Sequence[Span]) -> NDArray[np.int32]:
    if len(spans) == 1:
        return np.array(spans[0].pages, np.int32, ndmin=2)
    pages = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in enumerate(spans):
        pages[row, : len(span.pages)] = span.pages
    return pages


def in_chunks(span: Span, chunk: int) -> Iterator[Batch]:
    """One sequence of any length, as the batches that compute it in turn."""
    first_output = len(span.tokens) - span.outputs
    for start in range(0, len(span.tokens), chunk):
        tokens = span.tokens[start : start + chunk]
        outputs = max(0, start + len(tokens) - max(start, first_output))
        yield build_batch([Span(tokens, span.past + start, span.pages, outputs)])
