"""Reading text that arrives in pieces as if it were all there.

Each step is a generator that yields while it needs more text. A step decides only on what no
later text can change, so results do not depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from runtime.text.markers import unfinished_start, words

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet read
        self.ended = False
        self.cut_off = False  # it was the token limit that ended the text
        self.starved = False  # a step has met the end of the text
        self.position = 0  # how many characters have been read
        self._read: list[str] = []

    def mark(self) -> int:
        return len(self._read)

    def rewind(self, mark: int) -> None:
        again = self.since(mark)
        self.text = again + self.text
        self.position -= len(again)
        del self._read[mark:]

    def since(self, mark: int) -> str:
        return "".join(self._read[mark:])

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if taken:
            self._read.append(taken)
            self.position += len(taken)
        return taken

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        self.starved |= not self.text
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
                self.starved = True
                return False
            yield
        found = self.text.startswith(literal)
        self.take(len(literal) if found else 0)
        return found

    def accept(self, literal: str) -> Step[bool]:
        """Reads all of `literal` or nothing, with any whitespace around its markers and words."""
        start = self.mark()
        for word in words(literal):
            yield from self.skip_space()
            if not (yield from self.exactly(word)):
                self.rewind(start)
                return False
        return True

    def accept_each(self, literals: Iterable[str]) -> Step[list[str]]:
        """Reads those that are there, in this order, and returns them."""
        found = []
        for literal in literals:
            if literal and (yield from self.accept(literal)):
                found.append(literal)
        return found

    def ahead(self, step: Step[T]) -> Step[T]:
        """The result of a step, with nothing read."""
        start = self.mark()
        result = yield from step
        self.rewind(start)
        return result

    def sees(self, *literals: str) -> Step[bool]:
        for literal in literals:
            if (yield from self.ahead(self.accept(literal))):
                return True
        return False

    def finished(self) -> Step[bool]:
        """Whether the model ends its turn here, whitespace aside."""
        start = self.mark()
        yield from self.skip_space()
        at_end = not (yield from self.peek())
        self.rewind(start)
        return at_end and not self.cut_off

    def until(self, markers: Sequence[str], sink: Sink = len) -> Step[str]:
        """Sends on the text before the first marker. Returns it unread, or nothing at the end."""
        while True:
            certain = len(self.text) if self.ended else unfinished_start(self.text, markers)
            first = ""
            for marker in markers:
                if (at := self.text.find(marker, 0, certain + len(marker))) >= 0:
                    certain, first = at, marker
            sink(self.take(certain))
            if first or self.ended:
                self.starved |= not first
                return first
            yield

    def _take_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text)
        return self.take(match.end() if match else 0)
