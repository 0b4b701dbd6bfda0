"""Turning tokens into text as they arrive, and ending it at a stop string."""

import codecs
from collections.abc import Iterable

from runtime.text.markers import unfinished_start
from runtime.text.tokenizers.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Invalid bytes become U+FFFD.

    The tokens continue a prompt, so a space at the start of the first one is kept.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        if token >= self._tokenizer.vocab_size:  # an output layer may be padded past the tokens
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopMatcher:
    """Passes text on up to the first stop string, holding back what may be the start of one.

    The stop that ends first wins, so the result does not depend on how the text was split.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
        else:
            start = unfinished_start(text, self._stops)
            self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
