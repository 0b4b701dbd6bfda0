#!/usr/bin/env python3
"""Write a GGUF with a real model's layer shapes and seeded random weights.

Large MoE checkpoints do not fit every machine, but speed depends on shapes and formats alone, so
a few full-size layers stand in for the model. The output is noise: use it for timing and for
comparing logits between engines, never for judging text. Each file loads in the engine that owns
its types: llama.cpp, or ik_llama.cpp.

    synthetic/make_gguf.py v2-lite q4_k_m out.gguf [--layers N] [--experts N] [--vocab N]

In place of q4_k_m, mxfp4_moe gives MXFP4 experts among Q8_0, as gpt-oss is published, and any one
tensor type such as q8_0 or iq4_xs gives every matrix that type.
"""

import argparse
import math
import os
import re
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

from runtime.graph.ggml_types import GGML_TYPES
from runtime.graph.weight import Weight

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from synthetic import deepseek41, everyday
from synthetic.metadata import write_metadata
from synthetic.shapes import SHAPES, Shape
from synthetic.tensors import tensors

BLOCKS_TO_DRAW_FROM = 256
GAINS = re.compile(r"(norm(_\d)?|rope_freqs|output_scale)\.weight|\.scale")  # which lie near 1
TYPES = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
TYPES += ["iq4_nl", "iq4_xs", "mxfp4", "tq2_0"]
TYPES += ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
OTHER_TYPES = [
    name.lower()
    for name, kind in GGML_TYPES.items()
    if kind.values > 1 and kind.number and name.lower() not in TYPES
]


def is_vector(name: str, dims: tuple[int, ...]) -> bool:
    return len(dims) == 1 or name.endswith((".bias", "ssm_a", "ssm_d", "ssm_norm.weight"))


def storage_type(name: str, dims: tuple[int, ...], mix: str, s: Shape) -> str:
    """Follow the usual Q4_K_M recipe, with its fallbacks for rows that 256 does not divide."""
    if "tid2eid" in name:
        return "I32"
    if is_vector(name, dims) or re.search("ffn_gate_inp|conv1d|hc_|_ape|engram_gate", name):
        return "F32"
    if mix == "mxfp4_moe":
        return "MXFP4" if "_exps" in name else "Q8_0"
    if mix != "q4_k_m":
        return "Q8_0" if dims[-1] % GGML_TYPES[mix.upper()].values else mix.upper()
    head = "token_embd.weight" if s.tied else "output.weight"
    odd_layer = name.startswith("blk.") and int(name.split(".")[1]) % 2 == 1
    finer = name == head or ("ffn_down" in name and odd_layer)
    if dims[-1] % 256:
        return "Q8_0" if finer else "Q5_0"
    return "Q6_K" if finer else "Q4_K"


def weight_deviation(name: str, dims: tuple[int, ...]) -> float:
    """Keep the residual stream led by the token, so that routing spreads over all experts."""
    if name == "token_embd.weight" or "engram_gate" in name:
        return 1.0
    ends_branch = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
    return (0.3 if ends_branch else 1.0) / math.sqrt(dims[-1])


def random_tensor(name: str, dims: tuple[int, ...], kind: str, seed: int, s: Shape) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if kind == "I32":  # each token's experts
        return rng.random((s.vocab, s.experts)).argsort()[:, : s.experts_used].astype(np.int32)
    if is_vector(name, dims):
        centre = -0.2 if name.endswith("ssm_a") else float(bool(GAINS.search(name)))
        if s.arch == "gemma4" and "attn_k_norm" in name:  # nothing else scales its scores
            centre = s.head**-0.5
        return rng.normal(centre, 0.02, dims).astype(np.float32)
    deviation = weight_deviation(name, dims)
    if kind == "F32":
        floats = rng.normal(0, deviation, dims).astype(np.float32)
        if "ffn_gate_inp" in name:  # as converted from a checkpoint in BF16
            floats.view(np.uint32)[...] &= 0xFFFF0000
        return floats

    scale, blocks = random_blocks(kind, deviation)
    count = math.prod(dims) // GGML_TYPES[kind].values
    rows = blocks.take(rng.integers(len(blocks), size=count), axis=0).reshape(*dims[:-1], -1)
    return np.concatenate([np.tile(scale, (*dims[:-1], 1)), rows], axis=-1) if len(scale) else rows


@cache
def random_blocks(kind: str, deviation: float) -> tuple[np.ndarray, np.ndarray]:
    """What leads each row, and those of many random blocks that are centred and of this size."""
    rng = np.random.default_rng(0)
    _, values, size, lead = GGML_TYPES[kind]
    kept = np.empty((0, lead + size), np.uint8)
    if values == 1:
        floats = rng.normal(0, deviation, (BLOCKS_TO_DRAW_FROM, 1)).astype(np.float32)
        kept = gguf.quantize(floats, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    while len(kept) < BLOCKS_TO_DRAW_FROM:
        blocks = rng.integers(256, size=(4096, lead + size), dtype=np.uint8)
        if len(kept):
            blocks[:, :lead] = kept[0, :lead]
        if kind == "Q8_0":
            blocks[blocks == 0x80] = 0  # quantizers never write -128
        with np.errstate(all="ignore"):
            floats = decoded(kind, blocks) / deviation
            fits = (np.abs(np.log2(floats.std(axis=1))) < 0.75) & (np.abs(floats.mean(axis=1)) < 1)
        kept = np.vstack([kept, blocks[fits][: 1 if lead and not len(kept) else None]])
    return kept[0, :lead], np.ascontiguousarray(kept[:, lead:])


def decoded(kind: str, rows: np.ndarray) -> np.ndarray:
    return Weight("", (len(rows), GGML_TYPES[kind].values), kind, lambda a, b: rows[a:b]).floats()


def write_model(path: str, s: Shape, mix: str, hollow: bool = False) -> None:
    w = gguf.GGUFWriter(path, s.arch)
    write_metadata(w, s)
    plan = [(name, dims, storage_type(name, dims, mix, s)) for name, dims in tensors(s)]
    for name, dims, kind in plan:
        number, values, size, lead = GGML_TYPES[kind]
        nbytes = math.prod(dims[:-1]) * (lead + dims[-1] // values * size)
        w.add_tensor_info(name, dims, np.dtype(np.float32), nbytes, cast(Any, number))
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    nbytes = sum(info.nbytes + w.data_alignment for info in w.tensors[0].values())
    for seed, (name, dims, kind) in enumerate([] if hollow else plan):
        w.write_tensor_data(random_tensor(name, dims, kind, seed, s))
    w.close()
    if hollow:
        os.truncate(path, Path(path).stat().st_size + nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument(
        "mix", choices=["q4_k_m", "mxfp4_moe", *TYPES, *OTHER_TYPES, "f16", "bf16", "f32"]
    )
    parser.add_argument("output")
    parser.add_argument("--hollow", action="store_true", help="a header and a hole: no disk space")
    parser.add_argument("--mtp", action="store_true", help="add an MTP head, which is never right")
    sizes = ("layers", "experts", "vocab")
    for size in sizes:
        parser.add_argument(f"--{size}", type=int)
    args = parser.parse_args()
    overrides = {size: getattr(args, size) for size in sizes if getattr(args, size)}
    shape = replace(SHAPES[args.shape], **overrides, mtp=args.mtp)
    if shape.mtp and shape.arch in (*everyday.MODELS, deepseek41.ARCH):
        parser.error(f"there is no synthetic head for {args.shape}")
    write_model(args.output, shape, args.mix, args.hollow)


if __name__ == "__main__":
    main()
