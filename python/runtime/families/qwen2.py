"""Qwen2 and Qwen2-MoE, whose experts' weights are not normalised."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.families.routing import softmax_route
from runtime.graph.ops import Op


def qwen2(model: ModelReader) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"))
    route = partial(softmax_route, normalize=False)
    return decoder(model, attend, partial(mlp_or_experts, route=route))
