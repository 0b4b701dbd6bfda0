"""The rules by which routers pick experts."""

from collections.abc import Mapping

import numpy as np

from runtime.checkpoint import views
from runtime.errors import ModelError
from runtime.families.common.reader import ModelReader
from runtime.graph.ops import Embed, Op, OutputRows, Route
from runtime.graph.ops.experts import Scoring
from runtime.graph.weight import Floats

_SCORING: dict[int, Scoring] = {1: "softmax", 2: "sigmoid", 4: "sqrt_softplus"}


def softmax_route(layer: ModelReader, logits: Op, normalize: bool = True) -> Route:
    """`normalize` holds where the file has no key."""
    normalize = layer.settings.flag("expert_weights_norm", normalize)
    return Route(logits, layer.settings.integer("expert_used_count"), normalize=normalize)


def biased_route(
    layer: ModelReader,
    logits: Op,
    normalize: bool = False,
    unstated_groups: Mapping[tuple[str, int], tuple[int, int]] | None = None,
) -> Route:
    """DeepSeek's rule. Where the file has no keys, the last two arguments hold."""
    settings = layer.settings
    bias = layer.bias("exp_probs_b")
    # Where the key is absent, the selection bias tells GLM-4.7-Flash from V2.
    function = settings.integer("expert_gating_func", 0) or (2 if bias else 1)
    if not (scoring := _SCORING.get(function)):
        raise ModelError(f"the expert gating function {function} is not supported")
    groups, groups_used = (unstated_groups or {}).get((scoring, logits.width), (1, 1))
    groups = settings.integer("expert_group_count", groups) or 1
    return Route(
        logits,
        settings.integer("expert_used_count"),
        scoring,
        normalize=settings.flag("expert_weights_norm", normalize),
        scale=settings.number("expert_weights_scale", 0.0) or 1.0,
        bias=bias,
        groups=groups,
        groups_used=settings.integer("expert_group_used_count", groups_used) if groups > 1 else 1,
        group_rank=1 if scoring == "softmax" else 2,
        picks=_picks(layer, logits.width) if "ffn_gate_tid2eid" in layer else None,
    )


def _picks(layer: ModelReader, experts: int) -> Op:
    """Each token's experts, from a table of their numbers."""
    table, vocabulary = layer.weight("ffn_gate_tid2eid"), layer.tensors["token_embd.weight"].rows

    def checked(numbers: Floats) -> Floats:
        if not np.isin(numbers, np.arange(experts)).all():
            raise ModelError(f"tensor {table.name} names an expert that the model lacks")
        return numbers

    picks = Embed(views.mapped(views.reshaped(table, vocabulary), checked), main=False)
    return OutputRows(picks) if layer.is_last_layer else picks
