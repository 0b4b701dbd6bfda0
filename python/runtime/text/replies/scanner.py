"""Reading text that arrives in pieces as if it were all there.

Each step is a generator that yields while it needs more text. A step decides only on what no
later text can change, so results do not depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from runtime.text.markers import unfinished_start

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'[^"\[\]{}<`]*')
_SCALAR = re.compile(r"[\w.+-]*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet read
        self.ended = False
        self.cut_off = False  # a step failed only because the text had ended
        self._read: list[str] = []

    def mark(self) -> int:
        return len(self._read)

    def rewind(self, mark: int) -> None:
        self.text = "".join(self._read[mark:]) + self.text
        del self._read[mark:]

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if taken:
            self._read.append(taken)
        return taken

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def run(self, pattern: re.Pattern[str]) -> Step[str]:
        """The longest run of one class of characters."""
        pieces = [self._take_match(pattern)]
        while not self.text and (yield from self.peek()):
            pieces.append(self._take_match(pattern))
        return "".join(pieces)

    def skip_space(self) -> Step[None]:
        yield from self.run(_SPACE)

    def exactly(self, literal: str) -> Step[bool]:
        while len(self.text) < len(literal) and literal.startswith(self.text):
            if self.ended:
                self.cut_off = True
                return False
            yield
        found = self.text.startswith(literal)
        self.take(len(literal) if found else 0)
        return found

    def accept(self, literal: str) -> Step[bool]:
        """Reads all of `literal` or nothing, with any whitespace around its markers and words."""
        start = self.mark()
        for word in re.findall(r"<[^<>\s]*>|[^<\s]+|<", literal):
            yield from self.skip_space()
            if not (yield from self.exactly(word)):
                self.rewind(start)
                return False
        return True

    def sees(self, literal: str) -> Step[bool]:
        start = self.mark()
        found = yield from self.accept(literal)
        self.rewind(start)
        return found

    def until(self, markers: Sequence[str], sink: Sink) -> Step[str]:
        """Sends on the text before the first marker. Returns it unread, or nothing at the end."""
        while True:
            found = [(at, marker) for marker in markers if (at := self.text.find(marker)) >= 0]
            if found:
                at, marker = min(found)
                sink(self.take(at))
                return marker
            if self.ended:
                sink(self.take(len(self.text)))
                return ""
            sink(self.take(unfinished_start(self.text, markers)))
            yield

    def json_value(self, sink: Sink) -> Step[bool]:
        """Sends on one value, unchecked. False if the text ends or markup begins inside it."""
        yield from self.skip_space()
        if (yield from self.peek()) not in ('"', "[", "{"):
            sink(scalar := (yield from self.run(_SCALAR)))
            self.cut_off |= not self.text
            return bool(scalar)
        depth, in_string = 0, False
        while True:
            sink(self._take_match(_IN_STRING if in_string else _BETWEEN_STRINGS))
            if self.text in ("", "\\"):
                if self.ended:
                    sink(self.take(1))
                    self.cut_off = True
                    return False
                yield
                continue
            if self.text[0] in "<`":
                return False
            sink(character := self.take(1))
            in_string ^= character == '"'
            depth += (character in "[{") - (character in "]}")
            if not depth and not in_string:
                return True

    def _take_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text)
        return self.take(match.end() if match else 0)
