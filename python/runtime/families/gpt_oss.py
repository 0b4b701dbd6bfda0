"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

from functools import partial

from runtime.families.blocks import attention, decoder, experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.graph.ops import Clamp, Op


def gpt_oss(model: ModelReader) -> Op:
    rope = read_rope(model, "half", truncate=False)
    attend = partial(attention, rope=rope, sinks=True, window_period=2)
    return decoder(model, attend, partial(experts, clamp=Clamp(slope=1.702, limit=7.0)))
