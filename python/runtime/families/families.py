"""From a checkpoint to the graph of its family."""

from collections.abc import Callable

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.deci import deci
from runtime.families.deepseek2 import deepseek2
from runtime.families.glm4moe import glm4moe
from runtime.families.gpt_oss import gpt_oss
from runtime.families.granite import granite
from runtime.families.llama import llama
from runtime.families.minimax_m2 import minimax_m2
from runtime.families.qwen2 import qwen2
from runtime.families.qwen3 import qwen3
from runtime.families.qwen3next import qwen3next, qwen35
from runtime.families.reader import ModelReader
from runtime.graph import Graph
from runtime.graph.ops import Op

FAMILIES: dict[str, Callable[[ModelReader], Op]] = {
    "deci": deci,
    "deepseek2": deepseek2,
    "glm4moe": glm4moe,
    "gpt-oss": gpt_oss,
    "granite": granite,
    "granitemoe": granite,
    "llama": llama,
    "minimax-m2": minimax_m2,
    "qwen2": qwen2,
    "qwen2moe": qwen2,
    "qwen3": qwen3,
    "qwen35moe": qwen35,
    "qwen3moe": qwen3,
    "qwen3next": qwen3next,
}


def build_graph(checkpoint: Checkpoint) -> Graph:
    """Wires the model from its headers. A tensor with no place in it is an error."""
    with blaming(checkpoint.path):
        if not (family := FAMILIES.get(checkpoint.architecture)):
            raise ModelError(
                f"the architecture {checkpoint.architecture!r} is not supported;"
                f" these are: {', '.join(FAMILIES)}"
            )
        if not checkpoint.tensors:
            raise ModelError("the file holds a vocabulary or metadata, but no weights")
        model = ModelReader(checkpoint.settings, checkpoint.tensors)
        logits = family(model)
        if leftover := [w.name for name, w in checkpoint.tensors.items() if name not in model.used]:
            others = f", nor have {len(leftover) - 1} more" if len(leftover) > 1 else ""
            raise ModelError(
                f"tensor {leftover[0]} has no place in a {checkpoint.architecture} model{others}"
            )
        return Graph(logits, _exact_context(checkpoint.settings))


def _exact_context(settings: Settings) -> int:
    """A position-dependent temperature changes nothing within its length."""
    context = settings.integer("context_length", least=1)
    return min(context, settings.integer("attention.temperature_length", 0) or context)
