"""A tiny random DeepSeek V4.1 in its publisher's form, and what llama.cpp predicts with it.

transformers lacks the family. This remakes the stored predictions, from the repository's root:

    LLAMA_CPP_DIR=... LLAMA_CPP_BIN=... PYTHONPATH=tests/python python -m support.tiny_deepseek41
"""

import json
import os
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path

import numpy as np

from runtime.families import build_graph
from runtime.graph import ops
from runtime.graph.reference import Reference
from runtime.graph.reference_caches import span_scores
from runtime.graph.row_formats import ROW_FORMATS
from runtime.locate import open_checkpoint
from support.llama_cpp_converter import convert_with_llama_cpp
from support.tiny_models import save_tokenizer

STORED = Path(__file__).with_suffix(".npz")
LENGTH, BLOCK, VOCABULARY = 80, 5, 266
ROWS = np.arange(2, LENGTH, 3)  # whose logits are stored
ANCHORS = (3, 40, 62, 71)  # of drafts: within a window, and before and after a page's end
_WIDTH, _RANK, _INNER, _HEADS, _HEAD, _GROUPS, _STREAMS = 64, 32, 96, 6, 64, 3, 4
_TEXT = {
    "model_type": "deepseek_v41_text",
    "vocab_size": VOCABULARY,
    "hidden_size": _WIDTH,
    "moe_intermediate_size": _INNER,
    "num_hidden_layers": 8,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": 1,
    "head_dim": _HEAD,
    "qk_rope_head_dim": 16,
    "q_lora_rank": _RANK,
    "o_lora_rank": _RANK,
    "o_groups": _GROUPS,
    "hidden_act": "silu",
    "swiglu_limit": 2.0,
    "rms_norm_eps": 1e-20,
    "tie_word_embeddings": False,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 256,
    },
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "sliding_window": 8,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1, 0, 0],
    "compress_rope_theta": 160000,
    "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 6],
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 6,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 4,
    "hc_mult": _STREAMS,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [11 + 13 + 17 + 19 + 23 + 29, 31 + 37 + 41 + 43 + 47 + 53],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 10,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 236,
    "num_nextn_predict_layers": 2,
    "dspark_block_size": BLOCK,
    "dspark_noise_token_id": 5,
    "dspark_target_layer_ids": [3, 6, 7],
    "dspark_markov_rank": _RANK,
    "dspark_n_routed_experts": 3,
    "dspark_num_experts_per_tok": 2,
}
_FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
_IN_FP8 = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "shared_experts", "engram.wkv", "main_proj")
_FP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _layer_shapes(experts):
    mixes, vector = (2 + _STREAMS) * _STREAMS, (_WIDTH,)
    shapes = {"attn.wq_a": (_RANK, _WIDTH), "attn.q_norm": (_RANK,), "attn.attn_sink": (_HEADS,)}
    shapes |= {"attn.wq_b": (_HEADS * _HEAD, _RANK), "attn.wo_b": (_WIDTH, _GROUPS * _RANK)}
    shapes |= {"attn.wkv": (_HEAD, _WIDTH), "attn.kv_norm": (_HEAD,)}
    shapes |= {"attn.wo_a": (_GROUPS * _RANK, _HEADS * _HEAD // _GROUPS)}
    shapes |= {"ffn.gate": (experts, _WIDTH), "ffn.gate.bias": (experts,)}
    shapes |= {"ffn.gate.bias_vl": (experts,)}
    for branch in ("attn", "ffn"):
        shapes |= {f"{branch}_norm": vector, f"hc_{branch}_fn": (mixes, _STREAMS * _WIDTH)}
        shapes |= {f"hc_{branch}_base": (mixes,), f"hc_{branch}_scale": (3,)}
    for stem in ("ffn.shared_experts", *(f"ffn.experts.{index}" for index in range(experts))):
        shapes |= dict.fromkeys((f"{stem}.w1", f"{stem}.w3"), (_INNER, _WIDTH))
        shapes |= {f"{stem}.w2": (_WIDTH, _INNER)}
    return shapes


def _shapes(draft):
    shapes = {"embed": (VOCABULARY, _WIDTH), "head": (VOCABULARY, _WIDTH), "norm": (_WIDTH,)}
    tables = dict(zip(_TEXT["engram_layer_ids"], _TEXT["engram_num_embeddings"], strict=True))
    for index in range(_TEXT["num_hidden_layers"]):
        own = _layer_shapes(_TEXT["n_routed_experts"])
        if index in _TEXT["kv_source_layer_ids"]:
            parts = ("wkv", "wgate")[: _TEXT["compress_ratios"][index]]
            own |= {f"attn.compressor.{part}": (_HEAD, _WIDTH) for part in parts}
            own |= {"attn.compressor.norm": (_HEAD,), "attn.indexer.wk": (32, _HEAD)}
            own |= {"attn.indexer.k_norm": (32,)}
        if index in _TEXT["index_source_layer_ids"]:
            own |= {"attn.indexer.wq_b": (512, _RANK), "attn.indexer.weights_proj": (16, _WIDTH)}
        if index in tables:
            own |= {"engram.embed": (tables[index], 64), "engram.wkv": (5 * _WIDTH, 6 * 64)}
            own |= dict.fromkeys(("engram.q_weight", "engram.k_weight"), (_STREAMS, _WIDTH))
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    if draft:
        first = {"main_proj": (_WIDTH, 3 * _WIDTH), "main_norm": (_WIDTH,)}
        last = dict.fromkeys(("markov_head.embed", "markov_head.head"), (VOCABULARY, _RANK))
        last |= {"norm": (_WIDTH,), "confidence_head.proj": (1, _WIDTH + _RANK)}
        for stage, ends in enumerate((first, last)):
            own = _layer_shapes(_TEXT["dspark_n_routed_experts"]) | ends
            shapes |= {f"mtp.{stage}.{name}": shape for name, shape in own.items()}
    return shapes


def _tensor(module, shape):
    """Its values, and if the publisher quantizes it, the type of its codes, those and exponents."""
    random = np.random.RandomState(zlib.crc32(module.encode()))  # a stream that never changes
    if ".experts." in module:
        codes = random.randint(16, size=shape)
        exponents = random.randint(121, 123, (shape[0], shape[1] // 32))
        values = _FP4_LEVELS[codes] * 2.0 ** (exponents.repeat(32, axis=1) - 127)
        return values, ("I8", codes[:, ::2] | codes[:, 1::2] << 4, exponents)
    if (is_table := "engram.embed" in module) or any(part in module for part in _IN_FP8):
        height, middle = (1, 121) if is_table else (32, 121 - round(np.log2(shape[1]) / 2))
        codes = random.randint(64, 120, shape) | random.randint(2, size=shape) << 7
        exponents = random.randint(middle - 2, middle + 2, (shape[0] // height, shape[1] // 32))
        scales = 2.0 ** (exponents.repeat(height, axis=0).repeat(32, axis=1) - 127)
        return ROW_FORMATS["FP8_128"].levels[codes] * scales, ("F8_E4M3", codes, exponents)
    if len(shape) == 1 or module.endswith("_weight"):
        return random.normal(module.endswith(("norm", "_weight", "_scale")), 0.3, shape), None
    return random.normal(0, 1 if "embed" in module else shape[-1] ** -0.5, shape), None


def write_folder(folder, packed=False, draft=False):
    """The weights have the same values whether or not they are `packed` as FP8 and MXFP4."""
    tensors = {"aligner.w1.weight": ("F32", np.zeros((2, 2)))}
    for module, shape in _shapes(draft).items():
        is_bare = "hc_" in module or module.endswith(("bias", "_vl", "_sink", "_weight"))
        name, (values, quantized) = module + ".weight" * (not is_bare), _tensor(module, shape)
        tensors[name] = ("F32", values)
        if packed and quantized:
            tensors |= {name: quantized[:2], f"{module}.scale": ("F8_E8M0", quantized[2])}
    header, data = {}, bytearray()
    for name, (kind, values) in tensors.items():
        start = len(data)
        data += values.astype("<f4" if kind == "F32" else "u1").tobytes()
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": (start, len(data))}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]}
    config |= {"text_config": _TEXT} | ({"quantization_config": _FP8} if packed else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


def llama_cpp_logits(model, tokens, draft=None):
    """Every token's; and with a draft, each anchor's block of logits and of confidences.

    The files are first widened to floats, since llama.cpp rounds what it multiplies by MXFP4.
    """
    tree, binaries = Path(os.environ["LLAMA_CPP_DIR"]), Path(os.environ["LLAMA_CPP_BIN"]).resolve()

    def run(*command):
        result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
        assert result.returncode == 0, result.stderr[-2000:]

    def widened(path):
        wide = path.with_suffix(".f32")
        run(binaries / "llama-quantize", "--allow-requantize", path, wide, "f32", 1)
        return wide

    program, given, saved = (model.with_suffix(end) for end in (".out", ".tokens", ".logits"))
    includes = [f"-I{tree / folder}" for folder in ("include", "ggml/include")]
    source = Path(__file__).with_name("llama_cpp_logits.cpp")
    run("c++", source, *includes, binaries / "libllama.so", f"-Wl,-rpath,{binaries}", "-o", program)
    np.asarray(tokens, "<i4").tofile(given)
    drafting = (widened(draft), BLOCK, *ANCHORS) if draft else ()
    run(program, widened(model), given, saved, *drafting)
    logits, blocks = np.split(np.fromfile(saved, "<f4"), [len(tokens) * VOCABULARY])
    blocks = blocks.reshape(-1, BLOCK * (VOCABULARY + 1))
    drafts = blocks[:, :-BLOCK].reshape(-1, BLOCK, VOCABULARY)
    return logits.reshape(-1, VOCABULARY), drafts, blocks[:, -BLOCK:]


def _steady_tokens(graph):
    """A text at which no router or indexer nearly ties, as there rounding would decide."""
    random = np.random.RandomState(0)
    tokens = random.randint(VOCABULARY, size=LENGTH)
    while True:
        values, is_close = dict(Reference(tokens).values(graph)), np.zeros(LENGTH, bool)
        for op in graph.ops:
            if isinstance(op, ops.Select):
                given = (x[None] if x.ndim == 2 else x for x in map(values.get, op.inputs))
                scores = span_scores(op, *given)[0, 0]
            elif isinstance(op, ops.Route):
                scores = np.sqrt(np.logaddexp(0, values[op.logits])) + op.bias.floats()
            else:
                continue
            last, next_one = np.sort(-scores)[:, op.top_k - 1 : op.top_k + 1].T.clip(max=1e30)
            is_close |= (next_one - last < 0.02 * scores[abs(scores) < 1e9].std()) & (last < 1e30)
        if not is_close.any():
            return tokens
        tokens[is_close.argmax()] = random.randint(VOCABULARY)


def convert(tree, folder):
    """The model's file and its draft's, from llama.cpp's converter."""
    files = folder.with_suffix(".gguf"), folder.with_name("dspark.gguf")
    convert_with_llama_cpp(tree, [(folder, file, "f32") for file in files])
    return files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        published = write_folder(Path(scratch, "v41"), packed=True, draft=True)
        model_file, draft_file = convert(os.environ["LLAMA_CPP_DIR"], published)
        text = _steady_tokens(build_graph(open_checkpoint(model_file)))
        own, guessed, confidences = llama_cpp_logits(model_file, text, draft_file)
    halves = {"logits": own[ROWS].astype("f2"), "drafts": guessed.astype("f2")}
    np.savez(STORED, tokens=text, confidences=confidences, **halves)
