"""The names that publishers give the tensors of an MTP head, as GGUF's."""

import re
from collections.abc import Mapping

from runtime.checkpoint.hf.names import IN_LAYER, gguf_name
from runtime.checkpoint.layer import Tensors, layer_and_name

_APART = re.compile(r"(?:model\.)?mtp\.(?:(?:layers\.)?(\d{1,3})\.)?(.*)")
_COPIES = re.compile(r"(embed_tokens|emb\.tok_emb|shared_head\.head|head)\..*")  # of the model's
# While a family's rules for folders apply, which know a norm by the end of its name.
_E_NORM, _H_NORM = "nextn.e_norm", "nextn.h_norm"
_NAMES = {
    "enorm": _E_NORM,
    "pre_fc_norm_embedding": _E_NORM,
    "hnorm": _H_NORM,
    "pre_fc_norm_hidden": _H_NORM,
    "eh_proj": "nextn.eh_proj",
    "fc": "nextn.eh_proj",
    "e_proj": "nextn.e_proj",
    "h_proj": "nextn.h_proj",
    "fc_embedding": "nextn.e_proj",
    "fc_hidden": "nextn.h_proj",
    "hyper_connection_mixer.hc_norm": "nextn.hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "nextn.hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "nextn.hc_head_up",
    "norm": "nextn.shared_head_norm",
    "final_layernorm": "nextn.shared_head_norm",
    "shared_head.norm": "nextn.shared_head_norm",
    "transformer.shared_head.norm": "nextn.shared_head_norm",
    "transformer.shared_head.output": "nextn.shared_head_head",
    "pre_mlp_layernorm": "ffn_norm",
}


def place_in_head(stored: str, layers: int) -> tuple[int, str] | None:
    """The block of a folder's tensor, and its name there. None for one that is not the head's."""
    if match := _APART.fullmatch(stored):
        block = layers + int(match[1] or 0)
    elif (match := IN_LAYER.fullmatch(stored)) and int(match[1]) >= layers:
        block = int(match[1])
    else:
        return None
    return None if _COPIES.fullmatch(match[2]) else (block, match[2])


def head_name(block: int, inner: str, own_names: Mapping[str, str]) -> str:
    name = gguf_name(f"layers.{block}.{inner}", {**own_names, **_NAMES})
    return layer_and_name(name)[1] if ".output_hc_" in name else name


def with_norms_renamed(tensors: Tensors) -> Tensors:
    return {
        name.replace(_E_NORM, "nextn.enorm").replace(_H_NORM, "nextn.hnorm"): weight
        for name, weight in tensors.items()
    }
