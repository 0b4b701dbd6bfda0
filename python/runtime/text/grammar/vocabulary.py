"""Our tokenizer as llguidance needs it, built once for each model."""

import threading
import weakref
from typing import TYPE_CHECKING

from runtime.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class _Tokens:
    """A tokenizer in the shape that llguidance asks for. It must not keep ours alive."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)
        spelled = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        special = {token for token, data in enumerate(spelled) if not data}
        special |= {*tokenizer._vocabulary.controls.values(), *tokenizer.stop_tokens}
        self._bytes = {d[0]: t for t, d in enumerate(spelled) if len(d) == 1 and t not in special}
        self.tokens = [data or b"<padding>" for data in spelled]
        self.special_token_ids = sorted(special)
        self.eos_token_id = min(tokenizer.stop_tokens)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, for text that the grammar leaves no choice about."""
        tokenizer = self._tokenizer
        tokens = []
        for index, part in enumerate(tokenizer._plain_marker.split(data.decode())):
            tokens += (
                [tokenizer._vocabulary.markers[part]] if index % 2 else tokenizer._bpe.encode(part)
            )
        if b"".join(map(tokenizer.token_bytes, tokens)) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]


_built: "weakref.WeakKeyDictionary[Tokenizer, LLTokenizer]" = weakref.WeakKeyDictionary()
_building = threading.Lock()


def guidance_tokenizer(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.stop_tokens:
        raise ValueError("the model has no end token, so its replies cannot be constrained")
    with _building:
        if tokenizer not in _built:
            wrapper = TokenizerWrapper(_Tokens(tokenizer))
            _built[tokenizer] = LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_tokens))
        return _built[tokenizer]
