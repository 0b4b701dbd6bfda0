"""Hashed n-gram embeddings, which join the residual streams before one layer."""

import re
from dataclasses import replace

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.layer import Tensors
from runtime.checkpoint.quantized.eight_bit import scaled_table
from runtime.checkpoint.quantized.parts import take
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.reader import ModelReader
from runtime.families.common.streams import norm_each_stream
from runtime.graph import ops
from runtime.graph.weight import FLOAT_TYPES

TABLE = "per_layer_token_embd"
RAW_TENSORS = r".*\.ple\.ple_embedding\..*"
FOLDER_NAMES = {
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


def with_ngrams(layer: ModelReader, streams: ops.Op, count: int) -> ops.Op:
    """The streams as this layer takes them."""
    settings = layer.settings
    if "ple.layers" not in settings or settings.integers("ple.layers", 1) != [settings.layer]:
        return streams
    found = _embed(replace(layer, prefix=""))
    keys = norm_each_stream(layer, "ple_norm_key", layer.linear("ple_key", found), count)
    queries = norm_each_stream(layer, "ple_norm_query", streams, count)
    gated = ops.MatchGate(keys, queries, layer.linear("ple_value", found))
    normed = norm_each_stream(layer, "ple_norm_conv", gated, count)
    taps = views.refolded(
        layer.weight("ple_conv1d"), gated.width, settings.integer("ple.conv_kernel")
    )
    return ops.Add((streams, gated, ops.Convolve(normed, taps, dilation=found.order)))


def _embed(model: ModelReader) -> ops.NgramEmbed:
    settings, table = model.settings, model.weight(TABLE)
    order = settings.integer("ple.ngram_size", least=2)
    heads = (order - 1) * settings.integer("ple.heads_per_ngram", least=1)
    starts = settings.integers("ple.head_offsets", heads)
    sizes = settings.integers("ple.head_vocab_sizes", heads)
    return ops.NgramEmbed(
        TABLE,
        heads * settings.integer("embedding_length_per_layer_input", table.columns),
        table,
        tuple(settings.integers("ple.layer_multipliers", order)),
        tuple(range(start, start + size) for start, size in zip(starts, sizes, strict=True)),
        settings.integer("ple.eos_token_id"),
    )


def ngram_keys(config: Settings) -> Keys:
    if not config.values.get("ple_layer_ids"):
        return {}
    (layer,) = config.integers("ple_layer_ids", 1)  # GGUF has room for one
    ends = config.at_layer(0)  # the first, if it lists several
    return {
        "ple.layers": [layer - 1],
        "ple.ngram_size": config.integer("ngram_size", 3),
        "ple.heads_per_ngram": config.integer("heads_per_ngram", 8),
        "ple.conv_kernel": config.integer("ple_conv_kernel_size", 4),
        "ple.eos_token_id": ends.integer("eos_token_id"),
    }


def ngrams_from_raw(tensors: Tensors) -> Keys:
    """A folder keeps the hash's constants as tensors, and the table in shards, maybe of FP8."""
    if not tensors:
        return {}
    module = re.sub(r"(?<=\.ple_embedding\.).*", "", next(iter(tensors)))
    keys: Keys = {
        key: take(tensors, module + name, ("I64",), None).read(0, 1).view("<i8")[0].tolist()
        for name, key in _HASH_KEYS.items()
    }
    stem = f"{module}ngram_embedding"
    shards = sum(name.startswith(f"{stem}.shard_") for name in tensors)
    names = [f"{stem}.shard_{index}.weight" for index in range(shards)] or [f"{stem}.weight"]
    table = views.concatenated(stem, [take(tensors, n, (*FLOAT_TYPES, "F8_E4M3")) for n in names])
    if table.type == "F8_E4M3":
        table = scaled_table(table, take(tensors, f"{stem}.weight_scale", FLOAT_TYPES, 1))
    if tensors:
        raise ModelError(f"tensor {min(tensors)} has no place in an n-gram table")
    tensors[f"{TABLE}.weight"] = table
    return keys | {"embedding_length_per_layer_input": table.columns}
