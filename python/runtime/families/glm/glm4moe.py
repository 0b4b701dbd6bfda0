"""GLM-4.5 to 4.7: DeepSeek's experts, behind grouped-query attention that turns half of a head."""

from functools import partial

from runtime.checkpoint.conventions import ModelType
from runtime.checkpoint.hf.keys import grouped_expert_keys
from runtime.families.common.blocks import attention, decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Op


def glm4moe(model: ModelReader) -> Op:
    rope = read_rope(model, "half")

    def attend(layer: ModelReader, x: Op) -> Op:
        return attention(layer, x, rope, norms="each head" if "attn_q_norm" in layer else None)

    return decoder(model, attend, partial(mlp_or_experts, route=biased_route))


FAMILY = Family(
    wire=glm4moe,
    model_types={
        "glm4_moe": ModelType(
            "glm4moe",
            partial(grouped_expert_keys, dense_layers=1),
            {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
        )
    },
    gguf_names={"ffn_norm.weight": "post_attention_norm.weight"},
    can_smooth=True,
)
