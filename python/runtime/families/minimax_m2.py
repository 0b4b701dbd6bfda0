"""MiniMax-M2: queries and keys are normalised across all heads, and routing is by sigmoid."""

from functools import partial

from runtime.families.blocks import attention, decoder, experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.families.routing import biased_route
from runtime.graph.ops import Op


def minimax_m2(model: ModelReader) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"), norms="all heads")
    return decoder(model, attend, partial(experts, route=partial(biased_route, normalize=True)))
