"""The keys and tensors of a synthetic DeepSeek V4.1, beyond those that it shares with V4.

The first half of its layers share rows that each stand for two tokens. The second half share a row
for each token, which the first of them writes: from there up, a prompt's early rows are not read.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from synthetic.shapes import HEAD, STREAMS, Shape, Tensor

ARCH = "deepseek41"
TABLE = "per_layer_token_embd.weight"
_ENGRAM_LAYER, _ORDER, _HEADS_PER_NGRAM, _ROW = 1, 4, 8, 256
_HEADS = (_ORDER - 1) * _HEADS_PER_NGRAM
_ROWS_PER_TOKEN = 13  # in each head, for each token of the vocabulary; the real model has 124


def _writers(s: Shape) -> list[int]:
    return [0, s.layers // 2]


def _choosers(s: Shape) -> list[int]:
    """The last chooses among the candidates."""
    return sorted({*_writers(s), s.layers - 1})


def _head_sizes(s: Shape) -> list[int]:
    return [(_ROWS_PER_TOKEN * s.vocab | 1) + 2 * head for head in range(_HEADS)]


def own_keys(s: Shape) -> dict[str, Any]:
    multipliers = np.random.default_rng(0).integers(2**63 // s.vocab, size=_ORDER) | 1
    return {
        "hash_layer_count": 0,
        "attention.compress_ratios": [2 if i < s.layers // 2 else 1 for i in range(s.layers)],
        "attention.kv_source_layers": _writers(s),
        "attention.indexer.source_layers": _choosers(s),
        "attention.indexer.candidate_top_k_blocks": 2048,
        "attention.indexer.candidate_block_size": 8,
        "attention.indexer.candidate_source_layer": np.int32(s.layers // 2),
        "ple.layers": [_ENGRAM_LAYER],
        "ple.ngram_size": _ORDER,
        "ple.heads_per_ngram": _HEADS_PER_NGRAM,
        "ple.layer_multipliers": multipliers.astype(np.uint64),
        "ple.head_offsets": np.cumsum([0, *_head_sizes(s)[:-1]], dtype=np.uint64),
        "ple.head_vocab_sizes": np.array(_head_sizes(s), np.uint64),
        "embedding_length_per_layer_input": _ROW,
        "engram.pad_token_id": 2,
        "engram.token_map": list(range(s.vocab)),
    }


def table(s: Shape) -> Tensor:
    return TABLE, (sum(_head_sizes(s)), _ROW)


def layer_tensors(s: Shape, layer: int) -> Iterator[Tensor]:
    if layer in _writers(s):
        for part in ("kv",) if layer else ("kv", "gate"):
            yield f"attn_compressor_{part}", (s.head, s.hidden)
        yield "attn_compressor_norm", (s.head,)
        yield from (("indexer.attn_k", (HEAD, s.head)), ("indexer.k_norm", (HEAD,)))
    if layer in _choosers(s):
        yield "indexer.attn_q_b", (s.index_heads * HEAD, s.q_lora)
        yield "indexer.proj", (s.index_heads, s.hidden)
    if layer == _ENGRAM_LAYER:
        yield "engram_kv", ((STREAMS + 1) * s.hidden, _HEADS * _ROW)
        yield "engram_gate", (STREAMS, s.hidden)
