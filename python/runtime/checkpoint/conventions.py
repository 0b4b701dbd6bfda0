"""What a family tells the readers and writers about its files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runtime.checkpoint.layer import Layer, Tensors, split_qkv
from runtime.checkpoint.settings import Settings

Keys = dict[str, Any]  # GGUF's, without the architecture's prefix


@dataclass(frozen=True)
class ModelType:
    """How to read a config.json with one `model_type`."""

    architecture: str
    # Beyond, or in place of, those that all types have.
    keys: Callable[[Settings], Keys] = lambda config: {}
    # transformers' defaults, where they are not Llama's. Only a type that has one for
    # `partial_rotary_factor` may turn part of a head.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)  # the usual key -> the publisher's
    # Settings to read in place of the file's own, where those have a form that no other type has.
    restated: Callable[[Settings], Mapping[str, Any]] = lambda config: {}
    activations: tuple[str, ...] = ("silu", "swish")  # as `hidden_act` may name the family's
    with_experts: str = ""  # the architecture of a model that has them, if that is another


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where a family's files depart from the usual. Names omit the layer's prefix."""

    model_types: Mapping[str, ModelType] = field(default_factory=dict)
    other_architectures: tuple[str, ...] = ()  # under which published GGUFs hold the same
    renamed_architectures: Mapping[str, str] = field(default_factory=dict)  # Ollama's -> ours
    wrappers: tuple[str, ...] = ()  # `model_type`s that leave the family to their `text_config`

    # From a folder to GGUF: modules or parameters that `hf/names.py` lacks, and then the tensors
    # that are stored in another form. The second argument is config.json.
    folder_names: Mapping[str, str] = field(default_factory=dict)
    from_folder: Callable[[Layer, Settings], None] = lambda layer, config: None
    # From the number of a layer in an MTP head and a name there, to its block and its name in that.
    head_block: Callable[[int, str], tuple[int, str]] = lambda layer, name: (layer, name)
    # The weights whose columns `from_folder` moves. Of any other it may move only rows.
    columns_move: tuple[str, ...] = ()
    # A pattern of the stored tensors that may have any type, and are no part of a quantized
    # matrix. `from_raw` may replace them, and gives any keys that they hold.
    raw_tensors: str = ""
    from_raw: Callable[[Tensors], Keys] = lambda tensors: {}

    # From GGUF to the one form that the wiring sees.
    unstated_keys: Callable[[Settings], Keys] = lambda settings: {}  # for a file that lacks them
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # the wiring's name -> the file's
    arrange: Callable[[Layer], None] = split_qkv
    arranged_keys: Callable[[Settings], Keys] = lambda settings: {}  # those that this changes
    derived: tuple[str, ...] = ()  # what `arrange` adds, and no file holds

    # Whether SmoothQuant knows every reader of its norms, and its MLPs are linear in `ffn_up`.
    can_smooth: bool = False
