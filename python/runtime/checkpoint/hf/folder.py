"""A Hugging Face folder, presented as the GGUF that it would convert to."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.conventions import Conventions
from runtime.checkpoint.head import with_head_keys
from runtime.checkpoint.hf.config import in_usual_form, model_keys, sampling_keys, text_settings
from runtime.checkpoint.hf.head_names import head_name, place_in_head, with_norms_renamed
from runtime.checkpoint.hf.names import IN_LAYER, gguf_name
from runtime.checkpoint.hf.rope import rope_divisors, rope_settings
from runtime.checkpoint.hf.safetensors import read_safetensors
from runtime.checkpoint.json_files import read_json
from runtime.checkpoint.layer import Tensors, by_layer, layer_and_name
from runtime.checkpoint.layout import HARMLESS_EXTRA, stays_float32
from runtime.checkpoint.quantized.methods import PART_TYPES, joiner
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import as_float32
from runtime.errors import ModelError
from runtime.graph.weight import FLOAT_TYPES, Weight

CONFIG_FILE = "config.json"
POOLING_FILE = "1_Pooling/config.json"  # sentence-transformers'
_POOLING_TYPES = {"mean_tokens": 1, "mean": 1, "cls_token": 2, "cls": 2, "lasttoken": 3}


def read_folder(
    folder: Path, families: Iterable[Conventions], lacking: Mapping[str, str]
) -> Checkpoint:
    """Everything but the tokenizer's keys. `lacking` says what some other types would need."""
    if not (folder / CONFIG_FILE).exists():
        inside = min(folder.glob("*.gguf"), default=None)
        advice = f"; for a GGUF, name the file itself, such as {inside}" if inside else ""
        raise ModelError(f"the folder has no {CONFIG_FILE}{advice}")
    with blaming(folder / CONFIG_FILE):
        known = {name: family for family in families for name in family.model_types}
        wrappers = {name for family in known.values() for name in family.wrappers}
        config = text_settings(Settings(read_json(folder / CONFIG_FILE)), wrappers)
        if not (family := known.get(name := config.text("model_type"))):
            names = ", ".join(sorted(known))
            advice = f"it needs {lacking[name]}" if name in lacking else f"these are: {names}"
            raise ModelError(f"the model type {name!r} is not supported; {advice}")
        config = in_usual_form(config, family.model_types[name])
        metadata, join = model_keys(config, family.model_types[name]), joiner(config, folder)
    if (path := folder / "generation_config.json").exists():
        with blaming(path):
            metadata |= sampling_keys(Settings(read_json(path)))
    described = Checkpoint(folder, metadata, {}, family)
    if (path := folder / POOLING_FILE).exists():
        with blaming(path):
            metadata[f"{described.settings.prefix}pooling_type"] = _pooling_type(read_json(path))
    stored = join(stored_tensors(described, PART_TYPES)) if join else stored_tensors(described)
    if family.raw_tensors:
        raw = stored_tensors(described, PART_TYPES, raw=True)
        metadata |= {described.settings.prefix + k: v for k, v in family.from_raw(raw).items()}
        stored |= raw
    tensors = _named_tensors(described, config, stored)
    return replace(described, tensors=tensors, head=partial(_head, described, config, join))


def _head(
    model: Checkpoint, config: Settings, join: Callable[[Tensors], Tensors] | None
) -> Tensors:
    layers = model.settings.integer("block_count")
    types = PART_TYPES if join else FLOAT_TYPES

    def is_wanted(name: str) -> bool:
        place = place_in_head(name, layers)
        return bool(place and not HARMLESS_EXTRA.fullmatch(f"layers.{place[1]}"))

    stored = read_safetensors(model.path, is_wanted, types)
    named, family = {}, model.conventions
    for name, weight in (join(stored) if join and stored else stored).items():
        if place := place_in_head(name, layers):
            block, inner = family.head_block(place[0] - layers, place[1])
            named[head_name(layers + block, inner, family.folder_names)] = weight
    named = _in_gguf_layout(replace(model, metadata=with_head_keys(model)), config, named)
    return {
        name: as_float32(weight) if stays_float32(name, weight) else weight
        for name, weight in with_norms_renamed(named).items()
    }


def _pooling_type(config: Mapping[str, Any]) -> int:
    for mode, number in _POOLING_TYPES.items():
        if config.get(f"pooling_mode_{mode}") or config.get("pooling_mode") == mode:
            return number
    raise ModelError("only pooling by the mean, the first token or the last is supported")


def stored_tensors(
    model: Checkpoint, types: Sequence[str] = FLOAT_TYPES, *, raw: bool = False
) -> Tensors:
    """The tensors of a folder that its model runs on, as they are named and laid out there."""
    layers = model.settings.integer("block_count")

    def is_wanted(name: str) -> bool:
        if raw != bool(re.fullmatch(model.conventions.raw_tensors, name)):
            return False
        layer = IN_LAYER.fullmatch(name)  # those past the count only draft tokens
        return not HARMLESS_EXTRA.fullmatch(name) and not (layer and int(layer[1]) >= layers)

    return read_safetensors(model.path, is_wanted, types)


def as_in_gguf(
    model: Checkpoint, module: str, down: Weight, up: Weight
) -> tuple[str, Weight, Weight]:
    """The name and the two factors of a change to a module, rearranged as its weight would be."""
    config = Settings(read_json(model.path / CONFIG_FILE) if model.path.is_dir() else {})
    name = gguf_name(f"{module}.weight", model.conventions.folder_names)
    if name not in model.tensors:  # fused, which only cuts rows, or else about to be refused
        return name.removesuffix(".weight"), down, up
    if layer_and_name(name)[1] in model.conventions.columns_move:
        down = _in_gguf_layout(model, config, {name: down})[name]
    else:
        up = _in_gguf_layout(model, config, {name: up})[name]
    return name.removesuffix(".weight"), down, up


def _in_gguf_layout(model: Checkpoint, config: Settings, tensors: Tensors) -> Tensors:
    rearrange = model.conventions.from_folder
    return by_layer(tensors, model.settings, lambda layer: rearrange(layer, config))


def _named_tensors(model: Checkpoint, config: Settings, stored: Tensors) -> Tensors:
    tensors: Tensors = {}
    for stored_name, weight in stored.items():
        name = gguf_name(stored_name, model.conventions.folder_names)
        if IN_LAYER.fullmatch(name):
            raise ModelError(f"tensor {name} has no place in a {model.architecture} model")
        if name in tensors:
            raise ModelError(f"tensor {name} is stored in two forms")
        tensors[name] = weight
    tensors = {
        name: as_float32(weight) if stays_float32(name, weight) else weight
        for name, weight in _in_gguf_layout(model, config, tensors).items()
    }
    needs_no_head = "output.weight" in tensors or "pooling_type" in model.settings
    if not needs_no_head and not config.flag("tie_word_embeddings", False):
        raise ModelError("tensor lm_head.weight is missing, and the embeddings are not tied")

    width = model.settings.integer("rope.dimension_count")
    base = model.settings.number("rope.freq_base")
    if divisors := rope_divisors(rope_settings(config), width, base):
        tensors.setdefault(divisors.name, divisors)
    return tensors
