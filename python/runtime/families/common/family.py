"""The record that says all that is particular to a family."""

from collections.abc import Callable
from dataclasses import dataclass

from runtime.checkpoint.conventions import Conventions
from runtime.families.common.reader import ModelReader
from runtime.graph.ops import Op


@dataclass(frozen=True, kw_only=True)
class Family(Conventions):
    """It runs the GGUF architectures that its `model_types` name."""

    wire: Callable[[ModelReader], Op]  # from tokens to logits
