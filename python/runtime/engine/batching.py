"""Lays the sequences of one step end to end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.graph import Batch
from runtime.graph.backend import Pool
from runtime.graph.weight import Floats


class SequenceChunk(NamedTuple):
    """One sequence's part of a step."""

    tokens: list[int]
    past: int
    pages: NDArray[np.int32]  # a table for each pool, or one for all
    outputs: int  # how many of its last rows need logits
    drafted: int = 0  # how many of its last tokens are guesses
    states: tuple[int, int] | None = None  # as in a batch
    adapter: int = 0
    embeddings: Floats | None = None  # in place of its first tokens
    first_read: int = 0  # as in a batch

    @property
    def changes_slot(self) -> bool:
        return self.states is not None and self.states[0] != self.states[1]


def build_batch(chunks: Sequence[SequenceChunk]) -> Batch:
    tokens: list[int] = []
    outputs: list[int] = []
    embedded: list[int] = []
    embeddings = []
    offsets = [0]
    for chunk in chunks:
        if chunk.embeddings is not None:
            embedded += range(len(tokens), len(tokens) + len(chunk.embeddings))
            embeddings.append(chunk.embeddings)
        tokens += chunk.tokens
        offsets.append(len(tokens))
        outputs += range(len(tokens) - chunk.outputs, len(tokens))
    skips = any(chunk.past < chunk.first_read for chunk in chunks)
    return Batch(
        tokens=np.array(tokens, np.int32),
        offsets=np.array(offsets, np.int32),
        past=np.array([chunk.past for chunk in chunks], np.int32),
        pages=_page_tables(chunks),
        outputs=np.array(outputs, np.int32),
        states=np.array([chunk.states for chunk in chunks], np.int32) if chunks[0].states else None,
        drafted=np.array([c.drafted for c in chunks], np.int32) if chunks[0].states else None,
        adapters=np.array([chunk.adapter for chunk in chunks], np.int32),
        embedded=np.array(embedded, np.int32) if embedded else None,
        embeddings=np.concatenate(embeddings) if embedded else None,
        first_read=np.array([chunk.first_read for chunk in chunks], np.int32) if skips else None,
    )


def _page_tables(chunks: Sequence[SequenceChunk]) -> NDArray[np.int32]:
    first = chunks[0].pages
    if len(chunks) == 1:
        return np.array(first[..., None, :], np.int32)
    longest = max(chunk.pages.shape[-1] for chunk in chunks)
    pages = np.zeros((*first.shape[:-1], len(chunks), longest), np.int32)
    for row, chunk in enumerate(chunks):
        pages[..., row, : chunk.pages.shape[-1]] = chunk.pages
    return pages


def ring_tables(pools: Sequence[Pool], slots: range) -> NDArray[np.int32]:
    """Tables that go round each pool, for a sequence that runs alone and never turns back."""
    return np.array([np.array(slots) % pool.pages for pool in pools], np.int32)


def in_chunks(chunk: SequenceChunk, max_rows: int) -> Iterator[Batch]:
    """One sequence of any length, as the batches that compute it in turn."""
    first_output = len(chunk.tokens) - chunk.outputs
    for start in range(0, len(chunk.tokens), max_rows):
        tokens = chunk.tokens[start : start + max_rows]
        outputs = max(0, start + len(tokens) - max(start, first_output))
        part = SequenceChunk(tokens, chunk.past + start, chunk.pages, outputs)
        yield build_batch([part._replace(first_read=chunk.past + first_output)])
