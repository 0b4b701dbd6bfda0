"""The indexer of DeepSeek's sparse attention, which chooses single tokens."""

from collections.abc import Callable, Mapping

from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.hf.keys import each_layer, layer_count
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.latent import Choose
from runtime.families.common.reader import ModelReader
from runtime.graph.ops import Cache, Op, Rope, Rotate, Select

INDEXER_NAMES: Mapping[str, str] = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
_KEY_EPS = 1e-6


def token_indexer(
    layer: ModelReader,
    x: Op,
    query_latent: Op,
    rope: Rope | None,
    eps: float = _KEY_EPS,
    temperature: Op | None = None,
    turns_last: bool = False,
) -> Select:
    """RoPE turns each head's first values, or else its last."""
    key = layer.layer_norm("indexer.k_norm", layer.linear("indexer.attn_k", x), eps)
    weights = layer.linear("indexer.proj", x)
    query = layer.linear("indexer.attn_q_b", query_latent)
    query = query * temperature if temperature else query
    if rope:
        start = max(0, key.width - rope.width) if turns_last else 0
        query, key = Rotate(query, weights.width, rope, start), Rotate(key, 1, rope, start)
    top_k = layer.settings.integer("attention.indexer.top_k", least=1)
    return Select(query, Cache((key,), heads=1), top_k, weights)


def reusing(choose: Choose, usual: Callable[[Settings], bool] = lambda layer: True) -> Choose:
    """A layer without an indexer takes the latest choice. `usual` tells them if no key does."""
    choices: list[Select | None] = []

    def chosen(layer: ModelReader, x: Op, query_latent: Op) -> Select | None:
        if layer.settings.flag("attention.indexer.types", usual(layer.settings)):
            choices.append(choose(layer, x, query_latent))
        elif choices:
            layer.skip("indexer.")
        else:
            raise ModelError("the first layer has no indexer, and no earlier choice to reuse")
        return choices[-1]

    return chosen


def indexer_keys(config: Settings, *, heads: int, top_k: int = 2048) -> Keys:
    """The last two hold where the file does not say."""
    return {
        "attention.indexer.head_count": config.integer("index_n_heads", heads),
        "attention.indexer.key_length": config.integer("index_head_dim", 128),
        "attention.indexer.top_k": config.integer("index_topk", top_k, least=1),
    }


def expect_indexed_layers(config: Settings) -> None:
    for layer in each_layer(config, "layer_types") if "layer_types" in config else ():
        layer.expect("layer_types", "indexed_attention")


def own_indexers(config: Settings) -> list[bool]:
    """Whether each layer makes a choice of its own, in any of the ways that GLM's files say it."""
    if key := next((k for k in ("indexer_types", "index_topk_pattern") if k in config), None):
        kinds = config.values[key]
        listed = {**config.values, key: list(kinds) if isinstance(kinds, str) else kinds}
        layers = each_layer(Settings(listed), key)
        for layer in layers:
            layer.expect(key, "full", "F", "shared", "S")
        return [layer.text(key) in ("full", "F") for layer in layers]
    period = max(config.integer("index_topk_freq", 1), 1)
    offset = config.integer("index_skip_topk_offset", 2)
    return [max(i - offset + 1, 0) % period == 0 for i in range(layer_count(config))]
