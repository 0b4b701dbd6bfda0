"""Qwen3-Next and Qwen3.5: most layers have a gated delta net, and the rest gated attention."""

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.graph.ops import DeltaNet, Op


def qwen3next(model: ModelReader, tiled: bool = False) -> Op:
    rope = read_rope(model, "half")

    def attend(layer: ModelReader, x: Op) -> Op:
        if "ssm_conv1d" in layer:
            return layer.linear("ssm_out", _delta_net(layer, x, tiled))
        return attention(layer, x, rope, norms="each head", gated=True)

    return decoder(model, attend, mlp_or_experts)


def qwen35(model: ModelReader) -> Op:
    """Quantized blocks span heads in `ssm_out`, so the files' order of heads cannot be undone."""
    return qwen3next(model, tiled=True)


def _delta_net(layer: ModelReader, x: Op, tiled: bool) -> Op:
    settings = layer.settings
    key_heads = settings.integer("ssm.group_count", least=1)
    keys = key_heads * settings.integer("ssm.state_size")
    query, key, value = layer.linears("attn_qkv", x, keys, keys)
    if tiled:
        rate, decay = layer.linear("ssm_beta", x), layer.linear("ssm_alpha", x)
    else:
        group = settings.integer("ssm.time_step_rank") // key_heads
        rate, decay = layer.linears("ssm_ba", x, group, groups=key_heads)
    return DeltaNet(
        query,
        key,
        value,
        layer.linear("attn_gate", x),
        rate,
        decay,
        convolution=layer.weight("ssm_conv1d"),
        decay_scale=layer.weight("ssm_a", suffix=""),
        decay_bias=layer.weight("ssm_dt", suffix=".bias"),
        norm=layer.weight("ssm_norm"),
        eps=settings.number("attention.layer_norm_rms_epsilon", above=0),
        key_heads=key_heads,
        tiled=tiled,
    )
