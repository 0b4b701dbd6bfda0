"""GLM-4.5 to 4.7: DeepSeek's experts, behind grouped-query attention that turns half of a head."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.families.routing import biased_route
from runtime.graph.ops import Op


def glm4moe(model: ModelReader) -> Op:
    rope = read_rope(model, "half")

    def attend(layer: ModelReader, x: Op) -> Op:
        return attention(layer, x, rope, norms="each head" if "attn_q_norm" in layer else None)

    return decoder(model, attend, partial(mlp_or_experts, route=biased_route))
