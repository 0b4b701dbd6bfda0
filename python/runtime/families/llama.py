"""Llama and its lookalikes; with experts, Mixtral."""

from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import expert_keys, window_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import pairs_made_adjacent
from runtime.families.common.blocks import attention, decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.graph.ops import Op

# Mistral's own format, in which RoPE's pairs are adjacent already.
MISTRAL_NAMES = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "mlp.w1": "ffn_gate",
    "mlp.w3": "ffn_up",
    "mlp.w2": "ffn_down",
}


def llama(model: ModelReader) -> Op:
    return decoder(model, partial(attention, rope=read_rope(model, "adjacent")), mlp_or_experts)


def make_pairs_adjacent(layer: Layer, config: Settings) -> None:
    """transformers turns value i of a head with value i + half, and GGUF with its neighbour."""
    counts = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}
    for name, weight in layer.tensors.items():
        if (key := counts.get(name.partition(".")[0])) and ".attention.w" not in weight.name:
            heads = layer.settings.integer(key, least=1)
            turned = layer.settings.integer("rope.dimension_count")
            layer.tensors[name] = pairs_made_adjacent(weight, heads, turned)


def _mistral_keys(config: Settings) -> Keys:
    return window_keys(config, lambda layer: True, 4096)


def _mixtral_keys(config: Settings) -> Keys:
    return window_keys(config, lambda layer: True) | expert_keys(config)


FAMILY = Family(
    wire=llama,
    model_types={
        "llama": ModelType("llama"),
        "mistral": ModelType("llama", _mistral_keys),
        "mixtral": ModelType("llama", _mixtral_keys, {"rms_norm_eps": 1e-5, "rope_theta": 1e6}),
    },
    folder_names=MISTRAL_NAMES,
    from_folder=make_pairs_adjacent,
    can_smooth=True,
)
