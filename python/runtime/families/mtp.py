"""Multi-token-prediction (MTP) heads: one more layer of the family, which guesses a token ahead.

The family wires that layer as a model of its own. Its embedding is then replaced by a projection
of the embedding and of the hidden state that predicted the token.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.head import with_head_keys
from runtime.errors import ModelError
from runtime.families.common.reader import ModelReader
from runtime.families.common.streams import norm_each_stream
from runtime.families.families import FAMILIES
from runtime.graph import Graph, ops
from runtime.graph.ops import Op
from runtime.graph.ops.basic import expect
from runtime.graph.passes.seeds import SEED, HeadGraphs, with_seed


def _normed(graph: Graph) -> Op:
    return next(op for op in reversed(graph.ops) if isinstance(op, ops.RmsNorm))


def _residual(graph: Graph) -> Op:
    return _normed(graph).inputs[0]


def _streams(graph: Graph) -> Op:
    return next(op for op in reversed(graph.ops) if isinstance(op, ops.WriteStreams))


# By architecture: the last hidden state, in the form that its head was trained on.
_SEEDS: dict[str, Callable[[Graph], Op]] = {
    "deepseek2": _normed,
    "deepseek32": _normed,
    "deepseek4": _streams,
    "glm-dsa": _normed,
    "glm4moe": _normed,
    "glm5-next": _normed,
    "glm5next": _normed,
    "llama": _normed,
    "mimo2": _residual,
    "nemotron_h_moe": _normed,
    "qwen35": _normed,
    "qwen35moe": _normed,
    "qwen3next": _normed,
    "qwen4": _streams,
    "qwen4exp": _streams,
    "qwen4moe": _streams,
    "step35": _residual,
}
# The tensors of a head that take the place of the model's, after its last layer.
_ENDS = {"shared_head_norm": "output_norm"}
_ENDS |= {f"hc_head_{part}": f"output_hc_{part}" for part in ("norm", "down", "up")}
# Other heads' output matrices are copies of the model's, which is packed already.
_WITH_OWN_OUTPUT = ("step35",)


class _HeadReader(ModelReader):
    """Its only layer is the one after the model's last."""

    def layers(self) -> Iterator[ModelReader]:
        index = self.settings.integer("block_count")
        yield replace(self, settings=self.settings.at_layer(index), prefix=f"blk.{index}.")

    @property
    def is_last_layer(self) -> bool:
        return True

    @property
    def is_head(self) -> bool:
        return True


def build_head(checkpoint: Checkpoint, model: Graph) -> HeadGraphs | None:
    """None if the checkpoint has no head. Of several blocks the first is used, for every guess."""
    with blaming(checkpoint.path):
        if not (own := checkpoint.head()):
            return None
        if not (seed_of := _SEEDS.get(architecture := checkpoint.architecture)):
            raise ModelError(f"the MTP head of a {architecture} model is not supported")
        block = f"blk.{checkpoint.settings.integer('block_count')}."
        tensors = {n: w for n, w in checkpoint.tensors.items() if ".lora_" not in n} | own
        for name, models in _ENDS.items():
            if weight := own.get(f"{block}nextn.{name}.weight"):
                tensors[f"{models}.weight"] = weight
        if architecture in _WITH_OWN_OUTPUT and (
            output := own.get(f"{block}nextn.shared_head_head.weight")
        ):
            tensors["output.weight"] = output
        settings = replace(checkpoint.settings, values=with_head_keys(checkpoint))
        reader, model = _HeadReader(settings, tensors), with_seed(model, seed_of)
        alone = model.with_outputs({"logits": FAMILIES[architecture].wire(reader)})
        [layer] = reader.layers()
        head = _fed(alone, layer, model.outputs[SEED].width)
        head = head.with_outputs(head.outputs | {SEED: seed_of(head)})
        for name in ("shared_head_", "hc_head_", "embed_tokens."):
            layer.skip(f"nextn.{name}")
        first = (name for name in own if name.startswith(block) or not name.startswith("blk."))
        if stray := [name for name in first if name not in reader.used]:
            raise ModelError(f"tensor {stray[0]} has no place in an MTP head")
        expect(not head.is_recurrent, "the MTP head has a recurrent layer")
        expect(head.outputs["logits"].width == model.vocab_size, "the head has another vocabulary")
        return HeadGraphs(model, head)


def _fed(graph: Graph, layer: ModelReader, seed_width: int) -> Graph:
    """Each residual stream is normalised and projected on its own, by the same matrix."""
    embedded = next(op for op in graph.ops if isinstance(op, ops.Embed))
    width, seed = embedded.width, ops.Input(SEED, seed_width)
    token, count = layer.norm("nextn.enorm", embedded), seed_width // width
    if count > 1 and layer.weight("nextn.hnorm").shape != (width,):
        normed = norm_each_stream(layer, "nextn.hnorm", seed, count)
    else:
        normed = layer.norm("nextn.hnorm", seed, heads=count)

    def projected(hidden: Op) -> Op:
        if "nextn.e_proj" in layer:
            return layer.linear("nextn.e_proj", token) + layer.linear("nextn.h_proj", hidden)
        return layer.linear("nextn.eh_proj", ops.Concat((token, hidden)))

    def is_start(op: Op) -> bool:
        first = op.parts[0] if isinstance(op, ops.Concat) else op
        return isinstance(first, ops.Embed) and op.width == seed_width

    if seed_width == width:
        start = projected(normed)
    else:
        streams = (ops.Slice(normed, range(i, i + width)) for i in range(0, seed_width, width))
        start = ops.Concat(tuple(map(projected, streams)))
    expect(start.width == seed_width, "the MTP head's projection is not as wide as the residual")
    return graph.rewritten(lambda op: start if is_start(op) else op)
