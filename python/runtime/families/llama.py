"""Llama and its lookalikes; with experts, Mixtral."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.rope import read_rope
from runtime.families.scope import Scope
from runtime.graph.ops import Op


def llama(model: Scope) -> Op:
    return decoder(model, partial(attention, rope=read_rope(model, "adjacent")), mlp_or_experts)
