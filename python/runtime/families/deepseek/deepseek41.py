"""DeepSeek V4.1: V4's window in every layer, beside compressed rows that few layers write.

The others read the latest such cache, by the latest indexer's choice. One indexer also picks
blocks of candidates, within which all later ones choose.
"""

from dataclasses import replace

from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common import engram
from runtime.families.common.blocks import Branch, decoder
from runtime.families.common.reader import ModelReader
from runtime.families.common.streams import LaggedConnections
from runtime.families.deepseek import deepseek4 as v4
from runtime.families.deepseek import dspark
from runtime.graph.ops import Cache, Compress, Op, Rope, Select


class _Streams(LaggedConnections):
    def through(self, layer: ModelReader, name: str, branch: Branch) -> LaggedConnections:
        streams = self.streams
        if name == "attn":
            streams = engram.with_engram(layer, streams, self.count)
        return LaggedConnections.through(replace(self, streams=streams), layer, name, branch)


class _Attention:
    """Takes the layers in order, and keeps what they share."""

    def __init__(self, model: ModelReader) -> None:
        settings = model.settings
        self._near, self._far = v4.ropes(model)
        self._writers = settings.integers("attention.kv_source_layers")
        self._choosers = settings.integers("attention.indexer.source_layers")
        self._picker = settings.integer("attention.indexer.candidate_source_layer", -1, least=-1)
        self._top_k = settings.integer("attention.indexer.top_k", least=1)
        self._caches: tuple[Cache, Cache] | None = None
        self._choice: Select | None = None
        self._candidates: Select | None = None

    def __call__(self, layer: ModelReader, x: Op) -> Op:
        index, period = layer.settings.layer, layer.settings.integer("attention.compress_ratios")
        rope = self._far if period else self._near
        latent = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x))
        query, window = layer.linear("attn_q_b", latent), v4.window_cache(layer, x, rope)
        if not period:
            return v4.attention_output(layer, query, rope, window, None, None)
        if index in self._writers:
            self._caches, self._choice = _entries_and_keys(layer, x, rope, period), None
        if not self._caches or self._caches[0].period != period:
            raise ModelError(f"no layer up to {index} caches a row for every {period} tokens")
        entries, keys = self._caches
        if index in self._choosers:
            choice = v4.choice_among(layer, x, latent, rope, keys, self._top_k)
            self._choice = replace(choice, within=self._candidates)
            if index == self._picker:
                self._candidates = _blocks(layer.settings, choice)
        if not self._choice:
            raise ModelError(f"no layer up to {index} has an indexer for its cache")
        return v4.attention_output(layer, query, rope, window, entries, self._choice)


def _entries_and_keys(layer: ModelReader, x: Op, rope: Rope, period: int) -> tuple[Cache, Cache]:
    """An index key is made from its entry. Both stand at the first of their tokens."""
    entry = layer.linear("attn_compressor_kv", x)
    if period > 1:
        entry = Compress(Cache((entry, layer.linear("attn_compressor_gate", x)), 1, period), period)
    entry = layer.norm("attn_compressor_norm", entry)
    key = layer.norm("indexer.k_norm", layer.linear("indexer.attn_k", entry))
    rope = replace(rope, lag=period - 1)
    entries, keys = (Cache((v4.turned(row, 1, rope),), 1, period=period) for row in (entry, key))
    return entries, keys


def _blocks(settings: Settings, choice: Select) -> Select:
    """The newest is always a candidate."""
    count = settings.integer("attention.indexer.candidate_top_k_blocks", least=1)
    size = settings.integer("attention.indexer.candidate_block_size", least=1)
    return replace(choice, top_k=count, block=size, local=1)


def deepseek41(model: ModelReader) -> Op:
    return decoder(model, _Attention(model), v4.experts, residual=_Streams)


def _keys(config: Settings) -> Keys:
    config.expect("gate_temp", 1)
    keys = v4.config_keys(config) | {
        "embedding_length_out": config.integer("hidden_size"),
        "hash_layer_count": 0,
        "attention.indexer.head_count": config.integer("index_n_heads", 32),
        "attention.kv_source_layers": config.integers("kv_source_layer_ids"),
        "attention.indexer.source_layers": config.integers("index_source_layer_ids"),
    }
    if (layer := config.integer("candidate_source_layer_id", -1, least=-1)) >= 0:
        keys |= {
            "attention.indexer.candidate_source_layer": layer,
            "attention.indexer.candidate_top_k_blocks": config.integer("candidate_topk_blocks"),
            "attention.indexer.candidate_block_size": config.integer("candidate_block_size"),
        }
    return keys | engram.config_keys(config) | dspark.config_keys(config)


_TYPE = replace(v4.MODEL_TYPE, architecture="deepseek41", keys=_keys)

FAMILY = replace(
    v4.FAMILY,
    wire=deepseek41,
    model_types={"deepseek_v41": _TYPE, "deepseek_v41_text": _TYPE},
    folder_names={
        **v4.FAMILY.folder_names,
        **engram.FOLDER_NAMES,
        **dspark.FOLDER_NAMES,
        "attn.indexer.wk": "indexer.attn_k",
        "attn.indexer.k_norm": "indexer.k_norm",
    },
    from_folder=engram.join_gains,
    raw_tensors=engram.RAW_TENSORS,
    from_raw=engram.table_from_raw,
    unstated_keys=engram.token_keys,
)
