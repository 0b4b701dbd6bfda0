"""Finding any of many fixed strings in a text."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from os.path import commonprefix


def any_of(markers: Iterable[str]) -> str:
    """A pattern for the longest marker at a position, as a trie: their number costs nothing."""
    ordered = sorted(set(markers))
    return _trie(ordered) if ordered else "(?!)"


def _trie(ordered: list[str]) -> str:
    shared = commonprefix(ordered)  # noqa: RUF071
    if len(ordered) == 1:
        return re.escape(shared)
    rests = (marker[len(shared) :] for marker in ordered)
    branches = [_trie(list(group)) for _, group in groupby(rests, key=lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"  # an empty branch goes last


@cache
def words(markup: str) -> tuple[str, ...]:
    """The parts of a style's markup, between which a model may write any whitespace."""
    return tuple(re.findall(r"<[^<>\s]*>|<?[^<\s]+|<", markup))


def unfinished_start(text: str, markers: Iterable[str]) -> int:
    """Where the longest tail of `text` that could grow into a marker starts; else `len(text)`."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
