"""A Hugging Face folder, presented as the GGUF that it would convert to."""

from collections.abc import Sequence
from pathlib import Path

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.hf_config import model_keys, sampling_keys
from runtime.checkpoint.hf_names import IN_LAYER, gguf_name
from runtime.checkpoint.hf_quantization import PART_TYPES, joiner
from runtime.checkpoint.hf_rope import llama3_divisors, rope_settings
from runtime.checkpoint.layout import HARMLESS_EXTRA, Tensors
from runtime.checkpoint.quantize import encoded, stays_float32
from runtime.checkpoint.safetensors_reader import read_json, read_safetensors
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import pairs_made_adjacent
from runtime.errors import ModelError
from runtime.graph.weight import FLOAT_TYPES

CONFIG_FILE = "config.json"


def read_folder(folder: Path) -> Checkpoint:
    """Everything but the tokenizer's keys."""
    if not (folder / CONFIG_FILE).exists():
        inside = min(folder.glob("*.gguf"), default=None)
        advice = f"; for a GGUF, name the file itself, such as {inside}" if inside else ""
        raise ModelError(f"the folder has no {CONFIG_FILE}{advice}")
    config = Settings(read_json(folder / CONFIG_FILE))
    with blaming(folder / CONFIG_FILE):
        metadata, join = model_keys(config), joiner(config)
    if (path := folder / "generation_config.json").exists():
        with blaming(path):
            metadata |= sampling_keys(Settings(read_json(path)))
    described = Checkpoint(folder, metadata, {})
    stored = join(stored_tensors(described, PART_TYPES)) if join else stored_tensors(described)
    return Checkpoint(folder, metadata, _named_tensors(described, config, stored))


def stored_tensors(model: Checkpoint, types: Sequence[str] = FLOAT_TYPES) -> Tensors:
    """The tensors of a folder that its model runs on, as they are named and laid out there."""
    layers = model.settings.integer("block_count")

    def is_wanted(name: str) -> bool:
        layer = IN_LAYER.fullmatch(name)  # those past the count only draft tokens
        return not HARMLESS_EXTRA.fullmatch(name) and not (layer and int(layer[1]) >= layers)

    return read_safetensors(model.path, is_wanted, types)


def _named_tensors(model: Checkpoint, config: Settings, stored: Tensors) -> Tensors:
    half_paired = _half_paired(model, config)
    tensors: Tensors = {}
    for stored_name, weight in stored.items():
        name = gguf_name(stored_name)
        if name in tensors:
            raise ModelError(f"tensor {name} is stored in two forms")
        if pairs := half_paired.get(name.split(".")[-2:][0]):
            weight = pairs_made_adjacent(weight, *pairs)
        tensors[name] = encoded(weight, "F32") if stays_float32(name, weight) else weight
    if "output.weight" not in tensors and not config.flag("tie_word_embeddings", False):
        raise ModelError("tensor lm_head.weight is missing, and the embeddings are not tied")

    rope = rope_settings(config)
    if rope.text("rope_type", "default") == "llama3":
        width = model.settings.integer("rope.dimension_count")
        divisors = llama3_divisors(rope, width, model.settings.number("rope.freq_base"))
        tensors[divisors.name] = divisors
    return tensors


def _half_paired(model: Checkpoint, config: Settings) -> dict[str, tuple[int, int]]:
    """Tensors whose RoPE pairs GGUF keeps adjacent and the folder does not: heads, turned rows."""
    heads = model.settings.integer("attention.head_count")
    rotated = model.settings.integer("rope.dimension_count")
    if model.architecture in ("llama", "granite", "granitemoe"):
        kv_heads = model.settings.integer("attention.head_count_kv")
        return {"attn_q": (heads, rotated), "attn_k": (kv_heads, rotated)}
    if model.architecture == "deepseek2" and not config.flag("rope_interleave", True):
        query = (heads, rotated)
        return {"attn_q": query, "attn_q_b": query, "attn_kv_a_mqa": (1, rotated)}
    return {}
