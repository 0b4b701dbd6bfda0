"""DeepSeek's Engram: hashed n-gram embeddings that join the residual streams at several layers.

GGUF keeps every layer's table in one tensor, and the constants of the hashes in keys. A folder
leaves those to be derived, from its settings and its tokenizer.
"""

import math
import re
from dataclasses import replace
from itertools import accumulate, count, islice

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.hf.names import IN_LAYER
from runtime.checkpoint.layer import Layer, Tensors
from runtime.checkpoint.quantized.eight_bit import SCALE_TYPES, scaled_table
from runtime.checkpoint.quantized.parts import take
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.ngrams import TABLE
from runtime.families.common.reader import ModelReader
from runtime.graph import ops
from runtime.graph.ops.basic import expect, expect_shape
from runtime.graph.weight import BLOCK, FLOAT_TYPES, Bytes, Weight

RAW_TENSORS = r".*\.engram\.embed\..*"
FOLDER_NAMES = {
    "engram.wkv": "engram_kv",
    "engram.q_weight": "engram_gate.weight",
    "engram.k_weight": "engram_key_gate.weight",
}
_MAX_HEADS = 1 << 10  # of all layers
_SEED_STEP = 10007  # a layer's multipliers are drawn with its number times this as the seed
_BLANKS = re.compile(r"[ \t\r\n]+")


def with_engram(layer: ModelReader, streams: ops.Op, stream_count: int) -> ops.Op:
    """The streams as this layer takes them."""
    layers = layer.settings.integers("ple.layers") if "ple.layers" in layer.settings else []
    if layer.settings.layer not in layers:
        return streams
    found = _embed(replace(layer, prefix=""), layers.index(layer.settings.layer), len(layers))
    keys, value = layer.linears("engram_kv", found, streams.width)
    expect_shape(gains := layer.weight("engram_gate"), stream_count, value.width)
    keys = ops.RmsNorm(keys, gains, layer.norm_eps)
    return streams + ops.MatchGate(keys, layer.bare_norm(streams, stream_count), value)


def _embed(model: ModelReader, index: int, modules: int) -> ops.NgramEmbed:
    settings, table = model.settings, model.weight(TABLE)

    def own(key: str, length: int) -> list[int]:
        return settings.integers(key, modules * length)[index * length :][:length]

    order = settings.integer("ple.ngram_size", least=2)
    heads = (order - 1) * settings.integer("ple.heads_per_ngram", least=1)
    spans = zip(own("ple.head_offsets", heads), own("ple.head_vocab_sizes", heads), strict=True)
    ids = np.array(settings.integers("engram.token_map", model.weight("token_embd").rows))
    distinct = int(ids.max()) + 1
    if (stated := settings.integer("engram.compressed_vocab_size", distinct)) != distinct:
        raise ModelError(
            f"the tokenizer has {distinct} distinct spellings, but the n-gram tables were made"
            f" for {stated}: it is not this model's"
        )
    return ops.NgramEmbed(
        f"engram {index}",
        heads * settings.integer("embedding_length_per_layer_input", table.columns),
        table,
        tuple(own("ple.layer_multipliers", order)),
        tuple(range(start, start + size) for start, size in spans),
        settings.integer("engram.pad_token_id"),
        separates=False,
        ids=ids,
    )


def config_keys(config: Settings) -> Keys:
    """The heads' sizes are the successive primes from `engram_vocab_size`."""
    if not config.values.get("engram_layer_ids"):
        return {}
    layers = config.integers("engram_layer_ids")
    order = config.integer("engram_max_ngram_size", 4, least=2)
    heads = config.integer("engram_n_heads", least=1)
    each = (order - 1) * heads
    expect(each * len(layers) <= _MAX_HEADS, f"{each} n-gram heads in {len(layers)} layers")
    expect(layers == sorted(set(layers)), "the Engram layers are out of order")
    numbers = count(config.integer("engram_vocab_size", least=2))
    primes = (n for n in numbers if (n % np.arange(2, math.isqrt(n) + 1)).all())
    sizes = list(islice(primes, each * len(layers)))
    rows = [sum(sizes[first : first + each]) for first in range(0, len(sizes), each)]
    if config.integers("engram_num_embeddings", len(layers)) != rows:
        raise ModelError(f"the setting engram_num_embeddings is not its heads' sizes, {rows}")
    distinct = config.integer("engram_compressed_vocab_size", least=1)
    bound = (2**63 - 1) // distinct // 2  # so that no product with an id overflows
    draws = (np.random.default_rng(_SEED_STEP * n).integers(bound, size=order) for n in layers)
    return {
        "ple.layers": layers,
        "ple.ngram_size": order,
        "ple.heads_per_ngram": heads,
        "ple.layer_multipliers": [2 * n + 1 for draw in draws for n in draw.tolist()],
        "ple.head_offsets": [0, *accumulate(sizes[:-1])],
        "ple.head_vocab_sizes": sizes,
        "embedding_length_per_layer_input": config.integer("engram_head_dim"),
        "engram.pad_token_id": config.integer("engram_pad_token_id", 2),
        "engram.compressed_vocab_size": distinct,
    }


def token_keys(settings: Settings) -> Keys:
    """Tokens that differ only in case, accents or spacing are hashed as one."""
    pieces = settings.values.get("tokenizer.ggml.tokens")
    if "ple.layers" not in settings or "engram.token_map" in settings or not pieces:
        return {}
    if not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces):
        raise ModelError("the setting tokenizer.ggml.tokens is not a list of strings")
    from tokenizers import decoders, normalizers

    steps = (normalizers.NFKC, normalizers.NFD, normalizers.StripAccents, normalizers.Lowercase)
    fold, strip = normalizers.Sequence([step() for step in steps]), normalizers.Strip()
    decoder = decoders.ByteLevel()

    def spelling(piece: str) -> str:
        if "\ufffd" in (text := decoder.decode([piece])):  # part of a character
            return piece
        folded = _BLANKS.sub(" ", fold.normalize_str(text))
        if folded != " ":
            folded = strip.normalize_str(folded)
        return str(folded.replace("\ue000", " ") or text)  # the publisher's stand-in for a space

    ids: dict[str, int] = {}
    return {"engram.token_map": [ids.setdefault(spelling(piece), len(ids)) for piece in pieces]}


def table_from_raw(tensors: Tensors) -> Keys:
    """A folder has a table for each layer, in FP8 with a scale for each block."""
    names = {int(m[1]): m[0] for m in map(IN_LAYER.fullmatch, tensors) if m and "weight" in m[2]}
    tables = []
    for name in (names[layer] for layer in sorted(names)):
        table = take(tensors, name, (*FLOAT_TYPES, "F8_E4M3"), None, None)
        if table.type == "F8_E4M3":
            expect(table.columns % BLOCK == 0, f"{name} has rows of {table.columns}")
            shape, stem = (table.rows, table.columns // BLOCK), name.removesuffix("weight")
            own = f"{stem}scale" if f"{name}_scale_inv" not in tensors else f"{name}_scale_inv"
            table = scaled_table(table, take(tensors, own, SCALE_TYPES, *shape))
        tables.append(table)
    if tensors:
        raise ModelError(f"tensor {min(tensors)} has no place in an n-gram table")
    if tables:
        tensors[f"{TABLE}.weight"] = views.concatenated(TABLE, tables)
    return {}


def join_gains(layer: Layer, _: Settings) -> None:
    """Only the product of the gains of the queries and of the keys matters."""
    if not (queries := layer.tensors.get(name := "engram_gate.weight")):
        return
    if not (keys := layer.tensors.pop("engram_key_gate.weight", None)):
        raise ModelError(f"tensor {queries.name.replace('q_weight', 'k_weight')} is missing")
    expect_shape(keys, *queries.shape)

    def read(start: int, stop: int) -> Bytes:
        return (queries.read_floats(start, stop) * keys.read_floats(start, stop)).view(np.uint8)

    layer.tensors[name] = Weight(queries.name, queries.shape, "F32", read)
