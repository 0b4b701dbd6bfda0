"""The language model of Qwen3-VL, dense or with experts. On text alone it is Qwen3."""

from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import expert_keys
from runtime.checkpoint.hf.rope import rope_settings, section_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.transpose import transposed
from runtime.families.common.family import Family
from runtime.families.qwen.qwen3 import qwen3


def _keys(config: Settings) -> Keys:
    """Both are for images, which llama.cpp may be given with a converted file."""
    taps = config.section("vision_config").values.get("deepstack_visual_indexes")
    deepstack = {"n_deepstack_layers": len(taps) if isinstance(taps, list) else 0}
    return deepstack | section_keys(rope_settings(config), [24, 20, 20])


def _from_folder(layer: Layer, config: Settings) -> None:
    """The publisher stacks experts as [in, out], and transformers saves them as [out, in].

    Either stack may be square, but never both, so their shapes tell which it is.
    """
    names = ("ffn_gate_up_exps.weight", "ffn_down_exps.weight")
    hidden = layer.settings.integer("embedding_length")
    inner = layer.settings.integer("expert_feed_forward_length", 0)
    shapes = [layer.tensors[name].shape[1:] for name in names if name in layer.tensors]
    if shapes == [(hidden, 2 * inner), (inner, hidden)]:
        for name in names:
            layer.change(name, partial(transposed, layer.prefix + name))


_DEFAULTS = {"rope_theta": 5e5}
_DENSE = ModelType("qwen3vl", _keys, _DEFAULTS | {"head_dim": 128})
_MOE = ModelType("qwen3vlmoe", lambda config: _keys(config) | expert_keys(config), _DEFAULTS)

FAMILY = Family(
    wire=qwen3,
    model_types={"qwen3_vl": _DENSE, "qwen3_vl_moe": _MOE},
    from_folder=_from_folder,
)
