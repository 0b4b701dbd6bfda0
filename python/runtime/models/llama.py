"""Llama and its lookalikes; with experts, Mixtral."""

from functools import partial

from runtime.graph.ops import Op
from runtime.models.blocks import attention, decoder, mlp_or_experts
from runtime.models.rope import read_rope
from runtime.models.scope import Scope


def llama(model: Scope) -> Op:
    return decoder(model, partial(attention, rope=read_rope(model, "adjacent")), mlp_or_experts)
