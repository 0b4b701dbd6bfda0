"""DSpark, DeepSeek V4.1's draft head: a few window layers that guess a block of tokens at once.

Their windows hold projections of the model's own streams. The block is the latest token and then
a filler, and its rows all see each other. A Markov head then shifts each row's logits by the guess
before it. A folder holds the head beside its model, and GGUF in a file of its own.
"""

import re

from runtime.checkpoint import views
from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.layer import layer_and_name
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.unread import refuse_unread_keys
from runtime.errors import ModelError
from runtime.families.common.blocks import decoder
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.streams import LaggedConnections, mean_of_streams
from runtime.families.deepseek import deepseek4 as v4
from runtime.graph import Graph, ops
from runtime.graph.backend import MAX_DRAFT
from runtime.graph.ops.basic import expect, expect_shape
from runtime.graph.passes.seeds import CONFIDENCE, SEED, BlockGraphs

_ARCHITECTURE, _OF_MODEL = "dflash", "deepseek41"
_FILLER = "tokenizer.ggml.mask_token_id"
_LENT = ("token_embd.weight", "output.weight")
# A folder keeps these in the first stage or the last, and GGUF outside the stages.
FOLDER_NAMES = {
    "main_proj": "fc",
    "main_norm": "enc.output_norm",
    "markov_head.embed": "markov_w1",
    "markov_head.head": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
_ENDS = {name: name for name in FOLDER_NAMES.values()} | {"nextn.shared_head_norm": "output_norm"}
# The model's keys that its head lacks.
_MODELS_OWN = re.compile(
    r"(rope\.scaling|ple|engram|dspark)\..*|attention\.(indexer|kv_|compress_).*|embedding_length_.*"
)


def config_keys(config: Settings) -> Keys:
    if not config.integer("dspark_block_size", 0):
        return {}
    return {
        "dspark.block_size": config.integer("dspark_block_size"),
        "dspark.target_layers": config.integers("dspark_target_layer_ids"),
        "dspark.expert_count": config.integer("dspark_n_routed_experts"),
        "dspark.expert_used_count": config.integer("dspark_num_experts_per_tok"),
        "dspark.noise_token_id": config.integer("dspark_noise_token_id"),
    }


def is_draft(file: Checkpoint) -> bool:
    return file.architecture == _ARCHITECTURE


def own_draft(model: Checkpoint) -> Checkpoint | None:
    """The head that a folder holds, as the file that it would convert to."""
    settings, tensors, stages = model.settings, {}, 0
    if "dspark.block_size" not in settings:
        return None
    for whole, weight in model.head().items():
        layer, name = layer_and_name(whole)
        stage, stem = (layer or 0) - settings.integer("block_count"), name.removesuffix(".weight")
        stages = max(stages, stage + 1)
        if not name.startswith("exp_probs_b_vl"):
            tensors[f"{_ENDS[stem]}.weight" if stem in _ENDS else f"blk.{stage}.{name}"] = weight
    if not tensors:
        return None
    theirs = {k.removeprefix(settings.prefix): v for k, v in model.metadata.items()}
    own = {k.removeprefix("dspark."): v for k, v in theirs.items() if k.startswith("dspark.")}
    limits = [settings.at_layer(0).number("swiglu_clamp_exp")] * stages
    keys = {
        key: value
        for key, value in theirs.items()
        if settings.prefix + key in model.metadata and not _MODELS_OWN.fullmatch(key)
    }
    keys |= own | {"block_count": stages, "attention.compress_ratios": [0] * stages}
    keys |= {"swiglu_clamp_exp": limits, "swiglu_clamp_shexp": limits}
    keys |= {"hyper_connection.single_pass": True}
    metadata = {key: value for key, value in theirs.items() if key.startswith("tokenizer.")}
    metadata |= {f"{_ARCHITECTURE}.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": _ARCHITECTURE, _FILLER: own["noise_token_id"]}
    return Checkpoint(model.path, metadata, tensors)


def build_draft(draft: Checkpoint, checkpoint: Checkpoint, model: Graph) -> BlockGraphs:
    """The head embeds and predicts with its model's matrices."""
    with blaming(draft.path):
        settings = draft.settings
        is_lagged = settings.flag("hyper_connection.single_pass", False)
        if checkpoint.architecture != _OF_MODEL or not is_lagged:
            raise ModelError("only DeepSeek V4.1's DSpark head is supported, beside its own model")
        settings.expect("sample_from_anchor", True)
        settings.expect("has_confidence_head", True)
        lent = {n: w for n, w in checkpoint.tensors.items() if n in _LENT}
        reader = ModelReader(settings, {**draft.tensors, **lent})
        seed = _taps(model, settings.integers("target_layers"))
        head, markov = _wire(reader, seed.width)
        if stray := [name for name in draft.tensors if name not in reader.used]:
            raise ModelError(f"tensor {stray[0]} has no place in a DSpark head")
        settings.asked.add("context_length")  # the model's holds
        refuse_unread_keys(settings, has_experts=True)
        filler = Settings(draft.metadata).integer(_FILLER)
        expect(filler < model.vocab_size, f"no token {filler}")
        return BlockGraphs(
            model.with_outputs({**model.outputs, SEED: seed}),
            Graph(head, model.context_length),
            Graph(markov, model.context_length),
            filler,
        )


def _taps(model: Graph, layers: list[int]) -> ops.Op:
    """The means of the streams that these layers take, side by side."""
    weighers = [op for op in model.ops if isinstance(op, ops.HyperWeights)][::2]
    expect(bool(layers) and max(layers) < len(weighers), f"the head reads the layers {layers}")
    taken = (weighers[layer] for layer in layers)
    return ops.Concat(tuple(mean_of_streams(op.streams, op.count) for op in taken))


def _wire(head: ModelReader, seed_width: int) -> tuple[dict[str, ops.Op], dict[str, ops.Op]]:
    """The outputs of a block's rows, and what the guess before each adds to them."""
    block, rope = head.settings.integer("block_size", least=1), read_rope(head, "adjacent")
    expect(block <= MAX_DRAFT, f"a block of {block} guesses")
    context = head.norm("enc.output_norm", head.linear("fc", ops.Input(SEED, seed_width)))

    def attend(layer: ModelReader, x: ops.Op) -> ops.Op:
        layer.settings.expect("attention.compress_ratios", 0)
        query = layer.linear("attn_q_b", layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x)))
        before, own = (v4.window_cache(layer, rows, rope) for rows in (context, x))
        return v4.attention_output(layer, query, rope, before, own, None, block)

    logits = decoder(head, attend, v4.experts, residual=LaggedConnections)
    hidden = logits.inputs[0].inputs[0]  # before the last norm
    earlier = ops.OutputRows(head.embed("markov_w1"))
    shifts = head.linear("markov_w2", earlier)
    expect_shape(head.weight("markov_w1"), logits.width, earlier.width)
    expect(shifts.width == logits.width, "the head has another vocabulary")
    row = views.refolded(head.weight("conf_proj"), 1, hidden.width + earlier.width)
    by_hidden = views.mapped(row, lambda values: values[:, : hidden.width], hidden.width)
    by_earlier = views.mapped(row, lambda values: values[:, hidden.width :], earlier.width)
    return (
        {"logits": logits, CONFIDENCE: ops.Linear(hidden, by_hidden, head.bias("conf_proj"))},
        {"logits": shifts, CONFIDENCE: ops.Linear(earlier, by_earlier)},
    )
