"""Llama and its lookalikes; with experts, Mixtral."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.graph.ops import Op


def llama(model: ModelReader) -> Op:
    return decoder(model, partial(attention, rope=read_rope(model, "adjacent")), mlp_or_experts)
