"""GGUF files with real models' shapes, from scripts/synthetic/make_gguf.py."""

import os
import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import gguf

SCRIPT = Path(__file__).parents[3] / "scripts/synthetic/make_gguf.py"


@cache
def _script():
    return runpy.run_path(str(SCRIPT))["write_model"].__globals__


def write_synthetic(path, shape, mix="q4_k_m", **sizes):
    _script()["write_model"](str(path), replace(_script()["SHAPES"][shape], **sizes), mix)
    return path


def write_header(path, shape, **sizes):
    """The weights are a hole in the file."""
    with (
        patch.dict(_script(), random_tensor=lambda *_: None),
        patch.object(gguf.GGUFWriter, "write_tensor_data"),
    ):
        write_synthetic(path, shape, **sizes)
    os.truncate(path, 1 << 39)  # room for DeepSeek-V3
    return path
