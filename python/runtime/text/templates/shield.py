"""Keeps control markers that users typed from becoming control tokens.

Before a template sees a string, the first character of each marker in it is swapped for a stand-in
that occurs nowhere else. The output is cut at the markers that remain, which are the template's
own, and only then are the characters put back.
"""

import json
import re
from collections.abc import Collection
from itertools import chain
from typing import Any

from runtime.text.markers import any_of

# Rare ideographs and then private use. The first are printable, so `repr` leaves them alone.
_STAND_INS = (range(0x20000, 0x2A6D7), range(0xF0000, 0xFFFFE))
_RARE = re.compile("[\U00020000-\U000ffffd]")
_ESCAPED_PAIR = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]


class Shield:
    """What to look for; built once for a vocabulary."""

    def __init__(self, controls: Collection[str]) -> None:
        # A string's end may meet more text in the output, so half a marker there counts too.
        halves = {m[:end] for m in controls if not m[0].isalnum() for end in range(1, len(m))}
        self.initials = sorted({marker[0] for marker in controls})
        # The first character leads the pattern, so that `re` skips to it without trying the rest.
        starts_marker = rf"(?<=(?={any_of(controls)}|{any_of(halves)}\s*\Z).)"
        self.pattern = re.compile(any_of(self.initials) + starts_marker, re.DOTALL)


class Disguise:
    """The stand-ins for one rendering. `everything` is all the text that can reach its output."""

    def __init__(self, shield: Shield, everything: str) -> None:
        taken = set(_RARE.findall(everything)) | set(_ESCAPED_PAIR.findall(everything))
        candidates = map(chr, chain(*_STAND_INS))
        free = (c for c in candidates if c not in taken and _escaped(c) not in taken)
        self._stand_ins = dict(zip(shield.initials, free, strict=False))
        if len(self._stand_ins) < len(shield.initials):
            raise ValueError("the messages hold too many distinct characters")
        self._pattern = shield.pattern
        self._used: set[str] = set()

    def hide(self, value: Any) -> Any:
        """Every string in JSON data, keys included."""
        if isinstance(value, str):
            return self._pattern.sub(self._swap, value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def restore(self, text: str) -> str:
        for initial in self._used:
            stand_in = self._stand_ins[initial]
            text = text.replace(stand_in, initial).replace(_escaped(stand_in), _escaped(initial))
        return text

    def _swap(self, match: re.Match[str]) -> str:
        self._used.add(match[0])
        return self._stand_ins[match[0]]
