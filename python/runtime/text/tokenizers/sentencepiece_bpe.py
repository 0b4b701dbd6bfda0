"""SentencePiece BPE (GGUF's `llama` model), through the `sentencepiece` library."""

import struct
from collections.abc import Mapping
from functools import cache
from itertools import repeat
from typing import Any

from sentencepiece import SentencePieceProcessor

from runtime.errors import ModelError
from runtime.text.tokenizers.vocabulary import (
    TokenType,
    Vocabulary,
    read_key,
    read_list,
    sentencepiece_bytes,
)

_TAIL = struct.Struct("<BfBB")  # of a piece: its score and its type, each after its field's tag


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    """One field of a protocol buffer; the library takes its model in no other form."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


@cache
def _head(length: int) -> bytes:
    """What precedes a piece's text of so many bytes. Start-up waits for every piece."""
    rest = length + _TAIL.size
    return _field(1, _field(1, bytes(length)) + bytes(_TAIL.size))[:-rest]


def _model_proto(vocabulary: Vocabulary, scores: list[float]) -> bytes:
    """Markers, padding and repeats become inert pieces, so that ids keep their places.

    The unknown piece that the library requires goes after the last real one.
    """
    texts, scores, kinds = list(vocabulary.tokens), list(scores), list(vocabulary.types)
    ordinary, seen = {TokenType.NORMAL, TokenType.BYTE}, {""}
    for token, text in enumerate(texts):
        if kinds[token] not in ordinary or text in seen:
            texts[token], scores[token], kinds[token] = f"<inert {token}>", 0, TokenType.CONTROL
        else:
            seen.add(text)
    data = list(map(str.encode, [*texts, "<inert unknown>"]))
    scores, kinds = [*scores, 0], [*kinds, TokenType.UNKNOWN]
    tails = map(_TAIL.pack, repeat(2 << 3 | 5), scores, repeat(3 << 3), kinds)
    listed = b"".join(map(b"".join, zip(map(_head, map(len, data)), data, tails, strict=True)))
    bpe, byte_fallback = _field(3, 2), _field(35, TokenType.BYTE in vocabulary.types)
    no_space_prefix, keep_spaces = _field(3, 0), _field(4, 0)
    normalizer = _field(1, b"identity") + no_space_prefix + keep_spaces
    return listed + _field(2, bpe + byte_fallback) + _field(3, normalizer)


class SentencePieceBpe:
    add_bos = True

    def __init__(self, metadata: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self._size = size = len(vocabulary.tokens)
        scores = read_list(metadata, "scores", float, int)
        if scores and len(scores) != size:
            raise ModelError(f"the vocabulary has {size} tokens but {len(scores)} scores")
        if len(set(scores)) <= 1:  # lost in conversion; pieces are stored in their merge order
            scores = list(range(0, -size, -1))
        try:
            self._encoder = SentencePieceProcessor(model_proto=_model_proto(vocabulary, scores))
        except (RuntimeError, ValueError, OverflowError) as error:
            raise ModelError(f"the SentencePiece vocabulary is damaged: {error!r}") from None
        types = vocabulary.types
        self._unknown = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else 0
        self._space_at_start = read_key(metadata, "add_space_prefix", bool, not vocabulary.is_gemma)
        scheme = read_key(metadata, "metaspace.prepend_scheme", str, "always")
        self._space_after_marker = self._space_at_start and scheme == "always"

    def adds_space(self, at_start: bool) -> bool:
        return self._space_at_start if at_start else self._space_after_marker

    def encode(self, text: str) -> list[int]:
        return [t if t < self._size else self._unknown for t in self._encoder.encode(text)]

    def piece_bytes(self, piece: str) -> bytes:
        return sentencepiece_bytes(piece)
