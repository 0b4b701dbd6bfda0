"""Tiny models with the MTP heads that transformers lacks, and what llama.cpp predicts with those.

Each weight is drawn from its name alone, so the stored predictions last. This remakes them:

    LLAMA_CPP_DIR=... LLAMA_CPP_BIN=... PYTHONPATH=tests/python python -m support.llama_cpp_heads
"""

import os
import re
import shutil
import subprocess
import tempfile
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file, save_file

from runtime.conversion import quantized
from runtime.conversion.save import save_gguf
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from runtime.mtp import with_head_kept
from support.tiny_heads import tiny_head
from support.tiny_models import tiny_model
from support.tiny_variants import VARIANTS

NAMES = ("v4", "glm5-next", "qwen4exp", "nemotron3-latent")
STORED = Path(__file__).with_suffix(".npz")
TOKENS = np.random.RandomState(0).randint(256, size=48).tolist()
STORED_ROWS = slice(None, None, 3)
# llama.cpp needs the published periods, and an indexer's heads unlike attention's.
_PERIODS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_V4 = VARIANTS["v4"]
_V4 = replace(_V4, config=_V4.config | {"compress_rates": _PERIODS, "index_head_dim": 128})


def _head_shapes(name, shapes):
    """By the publisher's names. Its layers are shaped like some of the model's."""
    width = shapes["lm_head.weight"][1]
    vector, square, joined = (width,), (width, width), (width, 2 * width)

    def like(pattern, prefix):
        found = ((re.fullmatch(pattern, key), shape) for key, shape in shapes.items())
        return {prefix + match[1]: shape for match, shape in found if match}

    def named(prefix, own):
        return {f"{prefix}{key}.weight": shape for key, shape in own.items()}

    feeding = {"enorm": vector, "hnorm": vector, "eh_proj": joined}
    if name == "glm5-next":
        block = "model.language_model.layers.3."
        own = named(block, feeding | {"shared_head.norm": vector})
        return own | like(r".*language_model\.layers\.1\.((?!hc_).*)", block)
    if name.startswith("nemotron"):
        own = named("mtp.layers.0.", feeding) | named("mtp.layers.1.", {"final_layernorm": vector})
        attention = like(r"backbone\.layers\.1\.(.*)", "mtp.layers.0.")
        return own | attention | like(r"backbone\.layers\.2\.(.*)", "mtp.layers.1.")
    own = like(r"model\.(hyper_connection_mixer\..*)", "mtp.")
    feeding = {"fc_embedding": square, "fc_hidden": square, "pre_fc_norm_embedding": vector}
    feeding["pre_fc_norm_hidden"] = own["mtp.hyper_connection_mixer.hc_norm.weight"]
    return own | named("mtp.", feeding) | like(r"model\.layers\.1\.(.*)", "mtp.layers.0.")


def _drawn(key, shape):
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    return np.float32(
        0.3 * noise + ("norm" in key) if len(shape) == 1 else noise / shape[-1] ** 0.5
    )


@cache
def folder_with_head(name):
    with patch.dict(VARIANTS, {"v4-peer": _V4}):
        source = (tiny_head("v4-peer") if name == "v4" else tiny_model(name)).folder
    folder = Path(shutil.copytree(source, source.with_name(f"{name}-drawn")))
    tensors = load_file(file := folder / "model.safetensors")
    shapes = {key: value.shape for key, value in tensors.items() if value.dtype.kind == "f"}
    if name == "v4":
        for key in (key for key in tensors if "tid2eid" in key):
            tokens, picks = np.indices(tensors[key].shape)
            tensors[key] = np.int64((tokens + picks) % (tensors[key].max() + 1))
    else:
        shapes |= _head_shapes(name, shapes)
    save_file(tensors | {key: _drawn(key, shape) for key, shape in shapes.items()}, file)
    return folder


def converted(folder, output):
    """The model's GGUF, and then the head's if it has one of its own."""
    model = open_checkpoint(folder)
    files = with_head_kept(model, build_graph(model), output)
    for checkpoint, path in files:
        save_gguf(quantized(checkpoint, "f32"), path)
    return [path for _, path in files]


def _main(scratch):
    tree, binaries = Path(os.environ["LLAMA_CPP_DIR"]), Path(os.environ["LLAMA_CPP_BIN"]).resolve()
    program, given, saved = (scratch / name for name in ("program", "tokens", "logits"))
    build = ["c++", Path(__file__).with_name("llama_cpp_head.cpp"), binaries / "libllama.so"]
    build += [f"-I{tree}/include", f"-I{tree}/ggml/include", f"-Wl,-rpath,{binaries}"]
    subprocess.run([*build, "-o", program], check=True)
    np.asarray(TOKENS, "<i4").tofile(given)
    logits = {}
    for name in NAMES:
        files = converted(folder_with_head(name), scratch / f"{name}.gguf")
        subprocess.run([program, files[0], files[-1], given, saved], check=True)
        logits[name] = np.fromfile(saved, "<f4").reshape(len(TOKENS) - 1, -1)[STORED_ROWS]
    np.savez_compressed(STORED, **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _main(Path(scratch))
