"""DeciLM in plain torch, as transformers has none. It offers what `tiny_models` asks of a model."""

import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch.nn import functional

_EPS, _ROPE_BASE = 1e-5, 500.0


class DeciReference:
    """A weight is made when a first pass asks for it."""

    MODEL_TYPE = "nemotron-nas"

    def __init__(self, options):
        named = {"model_type": self.MODEL_TYPE, "architectures": ["DeciLMForCausalLM"]}
        absent = {"num_key_value_heads": None, "intermediate_size": None}
        self._options = options | named | absent | {"rms_norm_eps": _EPS, "rope_theta": _ROPE_BASE}
        self.config = SimpleNamespace(**self._options)
        self._tensors = {}
        self(torch.zeros(1, 1, dtype=torch.long))

    def state_dict(self):
        return self._tensors

    def modules(self):
        return []

    def save_pretrained(self, folder):
        folder.mkdir()
        save_file(self._tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self._options))

    def __call__(self, tokens):
        config = self.config
        table = self._tensor("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        x = table[tokens[0]]
        for index, block in enumerate(config.block_configs):
            layer = f"model.layers.{index}."
            if not block["attention"]["no_op"]:
                normed = self._norm(layer + "input_layernorm", x)
                x = x + self._attention(layer + "self_attn.", normed, block["attention"])
            if not block["ffn"]["no_op"]:
                normed = self._norm(layer + "post_attention_layernorm", x)
                x = x + self._ffn(layer + "mlp.", normed, block["ffn"])
        x = self._norm("model.norm", x)
        tied = self._options.get("tie_word_embeddings")
        logits = x @ table.T if tied else self._linear("lm_head", x, config.vocab_size)
        return SimpleNamespace(logits=logits[None] * self._options.get("logit_scale", 1))

    def _tensor(self, name, *shape):
        return self._tensors.setdefault(name, torch.zeros(shape))

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[1:], self._tensor(f"{name}.weight", x.shape[1]), _EPS)

    def _linear(self, name, x, width, bias_key=None):
        bias = self._tensor(f"{name}.bias", width) if self._options.get(bias_key) else None
        return functional.linear(x, self._tensor(f"{name}.weight", width, x.shape[1]), bias)

    def _attention(self, prefix, x, settings):
        hidden, heads = x.shape[1], self.config.num_attention_heads
        if settings["replace_with_linear"]:
            return self._linear(prefix + "linear_attn", x, hidden)
        kv_heads = settings.get("num_key_value_heads") or heads // settings["n_heads_in_group"]
        query, key, value = (
            self._linear(f"{prefix}{part}_proj", x, count * hidden // heads, "attention_bias")
            .unflatten(1, (count, -1))
            .transpose(0, 1)
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        mixed = functional.scaled_dot_product_attention(
            _turned(query), _turned(key), value, is_causal=True, enable_gqa=True
        )
        mixed = mixed.transpose(0, 1).flatten(1)
        return self._linear(prefix + "o_proj", mixed, hidden, "attention_bias")

    def _ffn(self, prefix, x, settings):
        hidden = x.shape[1]
        if settings["replace_with_linear"]:
            return self._linear(prefix + "linear_mlp", x, hidden)
        inner = settings.get("intermediate_size")
        inner = inner or 256 * math.ceil(int(2 * settings["ffn_mult"] * hidden / 3) / 256)
        gate, up = (self._linear(f"{prefix}{n}_proj", x, inner, "mlp_bias") for n in ("gate", "up"))
        return self._linear(prefix + "down_proj", functional.silu(gate) * up, hidden, "mlp_bias")


def _turned(heads):
    _, length, width = heads.shape
    angles = torch.arange(length)[:, None] * _ROPE_BASE ** (-torch.arange(0, width, 2) / width)
    turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)
