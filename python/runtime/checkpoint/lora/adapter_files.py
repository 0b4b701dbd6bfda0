"""Reads a LoRA adapter from a PEFT folder or a GGUF, in the names and row order of its model."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from runtime.checkpoint import views
from runtime.checkpoint.adapter import Adapter, Factors
from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.gguf.reader import read_gguf
from runtime.checkpoint.hf.folder import as_in_gguf
from runtime.checkpoint.hf.safetensors import read_safetensors
from runtime.checkpoint.json_files import read_json
from runtime.checkpoint.layout import unfused
from runtime.checkpoint.lora.adapters import EMBEDDING
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.transpose import transposed
from runtime.errors import ModelError
from runtime.graph import Weight

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"

_GGUF_FACTOR = re.compile(r"(.+)\.weight\.lora_([ab])")
_PEFT_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# PEFT's options that make an adapter more than two factors beside an unchanged model.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_MAX_PATTERNS = 1 << 12
_CHANGES_THE_MODEL = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def read_adapter(path: Path, model: Checkpoint) -> Adapter:
    """Reads headers only. A file of a PEFT folder stands for the folder."""
    with blaming(path):
        if path.name in (_CONFIG_FILE, _WEIGHTS_FILE) and path.is_file():
            path = path.parent
        factors: dict[str, Factors] = {}
        for name, stored in (_read_peft if path.is_dir() else _read_gguf)(path, model):
            # The parts of a fused weight share its first factor.
            for part, up in unfused(model, f"{name}.weight", stored.up).items():
                factors[part.removesuffix(".weight")] = stored._replace(up=up)
        if not factors:
            raise ModelError("the adapter holds no tensors")
        return Adapter(path, factors)


def _read_gguf(path: Path, model: Checkpoint) -> Iterator[tuple[str, Factors]]:
    file = read_gguf(path)
    keys = Settings(file.metadata)
    if (keys.text("general.type", ""), keys.text("adapter.type", "")) != ("adapter", "lora"):
        raise ModelError("the file is not a LoRA adapter")
    if file.architecture != model.architecture:
        raise ModelError(f"the adapter is for {file.architecture}, not {model.architecture}")
    if "adapter.alora.invocation_tokens" in keys:
        raise ModelError("activated LoRA is not supported")
    alpha = keys.number("adapter.lora.alpha", 0.0)
    for name, down, up in _pairs(file.tensors, _GGUF_FACTOR):
        yield name, Factors(down, up, alpha / up.columns if alpha else 1.0)


def _read_peft(folder: Path, model: Checkpoint) -> Iterator[tuple[str, Factors]]:
    if not (folder / _CONFIG_FILE).exists():
        raise ModelError(f"the folder has no {_CONFIG_FILE}")
    config = Settings(read_json(folder / _CONFIG_FILE))
    _refuse_variants(config)
    alphas = _alpha_patterns(config)
    # PEFT saves an adapted embedding's own weight too, unchanged.
    tensors = read_safetensors(
        folder, lambda name: not name.endswith(".base_layer.weight"), file=_WEIGHTS_FILE
    )
    for module, down, up in _pairs(tensors, _PEFT_FACTOR):
        rank = math.sqrt(up.columns) if config.flag("use_rslora", False) else up.columns
        name, down, up = as_in_gguf(model, module, down, up)
        if name == EMBEDDING:
            down = views.reshaped(
                transposed(name, views.reshaped(down, 1, down.rows)), down.columns
            )
        own = (alpha for matches, alpha in alphas if matches(module))
        yield name, Factors(down, up, next(own, config.number("lora_alpha", 8)) / rank)


def _refuse_variants(config: Settings) -> None:
    if (kind := config.text("peft_type", "LORA")) != "LORA":
        raise ModelError(f"the adapter is of type {kind}, and only LORA is supported")
    if option := next(filter(config.values.get, _VARIANTS), None):
        raise ModelError(f"adapters with {option} are not supported; merge it into the model")
    if str(start := config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_MODEL):
        raise ModelError(f"the adapter needs a model that {start} has changed; merge it into that")


def _alpha_patterns(config: Settings) -> list[tuple[Callable[[str], bool], float]]:
    """Matched by pydantic's engine, in linear time: with `re`, a pattern could run for years."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    patterns, found = config.section("alpha_pattern"), []
    if len(patterns.values) > _MAX_PATTERNS:
        raise ModelError(f"the alpha_pattern is past the limit of {_MAX_PATTERNS} entries")
    for pattern in patterns.values:
        try:
            schema = core_schema.str_schema(pattern=rf"^(.*\.)?({pattern})$")
            matches: Callable[[str], bool] = SchemaValidator(schema).isinstance_python
        except (SchemaError, UnicodeError) as error:
            cause = str(error).splitlines()[-1].strip()
            raise ModelError(f"the alpha_pattern {pattern!r} is invalid: {cause}") from None
        found.append((matches, patterns.number(pattern)))
    return found


def _pairs(
    tensors: Mapping[str, Weight], naming: re.Pattern[str]
) -> Iterator[tuple[str, Weight, Weight]]:
    found: dict[str, dict[str, Weight]] = {}
    for name, weight in tensors.items():
        if not (match := naming.fullmatch(name)):
            raise ModelError(
                f"tensor {name} is not a LoRA factor; merge the adapter into the model"
            )
        if len(weight.shape) != 2:
            raise ModelError(f"tensor {name} is not one matrix; routed experts take no adapter")
        found.setdefault(match[1], {})[match[match.lastindex or 0].lower()] = weight
    for module, pair in found.items():
        if len(pair) < 2:
            raise ModelError(f"the adapter has only one of the two factors of {module}")
        yield module, pair["a"], pair["b"]
