"""From a checkpoint to the graph of its family."""

from importlib import import_module

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.head import is_head_alone
from runtime.checkpoint.unread import refuse_unread_keys
from runtime.errors import ModelError
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import scaled_context
from runtime.graph import Graph
from runtime.graph.passes.lora import with_lora

_MODULES = (
    "bailingmoe3",
    "deepseek.deepseek2",
    "deepseek.deepseek32",
    "deepseek.deepseek4",
    "deepseek.deepseek41",
    "dots3note",
    "gemma.gemma3",
    "gemma.gemma4",
    "glm.glm4moe",
    "glm.glm5_next",
    "glm.glm_dsa",
    "gpt_oss",
    "granite",
    "hy_v4",
    "kimi.kimi_k3",
    "kimi.kimi_k31",
    "kimi.kimi_linear",
    "laguna",
    "llama",
    "mimo2",
    "minimax.minimax_m2",
    "minimax.minimax_m3",
    "mistral.mistral3",
    "mistral.mistral4",
    "mistral.mistral_large4",
    "nvidia.deci",
    "nvidia.nemotron_h",
    "qwen.qwen2",
    "qwen.qwen3",
    "qwen.qwen35",
    "qwen.qwen3next",
    "qwen.qwen3vl",
    "qwen.qwen4",
    "qwen.qwen4exp",
    "step35",
)
# By GGUF's architecture.
FAMILIES: dict[str, Family] = {
    architecture: family
    for family in (import_module(f"{__package__}.{name}").FAMILY for name in _MODULES)
    for architecture in (
        *(kind.architecture for kind in family.model_types.values()),
        *family.other_architectures,
        *family.renamed_architectures,
    )
}
# What those that are known and do not run would need, by architecture or `model_type`.
LACKING = {
    name: needs
    for names, needs in {
        "muse-spark muse_spark muse_spark_text": (
            "a norm on each expert's result, and a residual that is scaled by channel"
        ),
        "inkling2 inkling2_text inkling2_loop": (
            "relative position biases and per-token sinks in attention, clipped queries and keys,"
            " and convolutions whose taps depend on the token"
        ),
    }.items()
    for name in names.split()
}


def build_graph(checkpoint: Checkpoint) -> Graph:
    """Wires the model from its headers. A tensor or setting with no place in it is an error."""
    with blaming(checkpoint.path):
        if not (family := FAMILIES.get(checkpoint.architecture)):
            needs = LACKING.get(checkpoint.architecture)
            advice = f"it needs {needs}" if needs else f"these are: {', '.join(FAMILIES)}"
            raise ModelError(
                f"the architecture {checkpoint.architecture!r} is not supported; {advice}"
            )
        if is_head_alone(checkpoint):
            raise ModelError("the file holds only an MTP head; give it with -md, beside its model")
        if not checkpoint.tensors:
            raise ModelError("the file holds a vocabulary or metadata, but no weights")
        model = ModelReader(checkpoint.settings, checkpoint.tensors)
        logits = family.wire(model)
        if leftover := [w.name for name, w in checkpoint.tensors.items() if name not in model.used]:
            others = f", nor have {len(leftover) - 1} more" if len(leftover) > 1 else ""
            raise ModelError(
                f"tensor {leftover[0]} has no place in a {checkpoint.architecture} model{others}"
            )
        graph = Graph({"logits": logits}, scaled_context(model.settings))
        has_experts = any("_exps." in name for name in checkpoint.tensors)
        refuse_unread_keys(model.settings, has_experts=has_experts)
        return with_lora(graph, model.updates)
