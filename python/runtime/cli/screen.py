"""Writing text that we did not write ourselves to a terminal."""

import os
import sys
from typing import TextIO

# Control characters become their visible symbols, so that no text can steer the terminal.
_HARMLESS: dict[int, str] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): "",
}


def show(text: str, stream: TextIO, *, dim: bool = False) -> None:
    """A file or a pipe gets the text exactly as it is."""
    if stream.isatty():
        text = text.translate(_HARMLESS)
        if dim and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[2m{text}\x1b[0m"
    stream.write(text)
    stream.flush()


def note(line: str) -> None:
    """A line from the program, as opposed to the model."""
    show(line, sys.stderr, dim=True)
    show("\n", sys.stderr)
