"""From a folder of floats to a compressed-tensors W8A8 folder, by SmoothQuant.

A few channels of a matrix's input are far larger than the rest, and would use up a token's whole
8-bit range. Dividing each channel by sqrt(activation peak / weight peak), and multiplying the
matrix's column by the same, shares that range between activations and weights. The division is
folded into what makes the input: a norm's gains, or the rows of the up projection. So the folder
holds nothing but what compressed-tensors describes.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.hf.folder import CONFIG_FILE, stored_tensors
from runtime.checkpoint.hf.names import gguf_name
from runtime.checkpoint.hf.safetensors import INDEX_FILE, SINGLE_FILE
from runtime.checkpoint.hub.repository import SMALL_FILES
from runtime.checkpoint.json_files import read_json
from runtime.checkpoint.layer import Tensors
from runtime.checkpoint.quantized.eight_bit import SMOOTHING_VERSION
from runtime.checkpoint.views import computed
from runtime.conversion.calibration import Peaks
from runtime.conversion.safetensors_writer import write_safetensors
from runtime.conversion.save import expect_outside_hub_cache
from runtime.errors import ModelError
from runtime.graph.weight import Bytes, Floats, Weight
from runtime.partial import partial_folder
from runtime.progress import Progress

_VALUES_PER_TASK = 1 << 18
_MIN_PEAK = 1e-5

_MATRIX = re.compile(r"(blk\.\d+\.)(\w+)(?:\.(\d+))?\.weight")  # layer, role, expert
# A norm, and the roles that read its output.
_READERS = {
    "attn_norm": "attn_(q|k|v|q_a|kv_a_mqa)",
    "attn_q_a_norm": "attn_q_b",
    "ffn_norm": r"ffn_(gate|up)\w*",
}
# An error in a router is costly, and latent attention needs its up-projection transposed too.
_KEPT_AS_FLOATS = ("ffn_gate_inp", "ffn_gate_inp_shexp", "attn_kv_b")


def save_w8a8(
    model: Checkpoint,
    output: Path,
    calibrate: Callable[[], Peaks],
    progress: Progress | None = None,
) -> None:
    """Calibrates only once the source and the output are known to be usable."""
    config = read_json(model.path / CONFIG_FILE) if model.path.is_dir() else None
    if config is None or config.get("quantization_config") is not None:
        raise ModelError(f"{model.path}: w8a8 is made from a safetensors folder of floats")
    if not model.conventions.can_smooth:
        raise ModelError(f"{model.path}: w8a8 cannot be made from a {model.architecture} model")
    stored = stored_tensors(model)
    roles = {name: gguf_name(name, model.conventions.folder_names) for name in stored}
    if not any(_is_quantized(roles[name], weight) for name, weight in stored.items()):
        raise ModelError(f"{model.path}: w8a8 needs rows that are a multiple of 32 long")

    with blaming(output):
        expect_outside_hub_cache(output)
    with blaming(output), partial_folder(output) as folder:
        peaks = calibrate()
        with blaming(model.path):
            named = {name: peaks[w] for name, w in model.tensors.items() if w in peaks}
            tensors = _smoothed(stored, roles, named)
        write_safetensors(tensors, folder / SINGLE_FILE, progress)
        for name in set(SMALL_FILES) - {CONFIG_FILE, INDEX_FILE}:
            if (model.path / name).is_file():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(model.path / name, folder / name)
        floats = [
            n for n, w in stored.items() if len(w.shape) > 1 and not _is_quantized(roles[n], w)
        ]
        config["quantization_config"] = w8a8_config([n.removesuffix(".weight") for n in floats])
        # Last, so that the remains of a killed conversion never load.
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def w8a8_config(float_modules: list[str]) -> dict[str, Any]:
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": sorted({"lm_head", *float_modules}),
        "smoothing_version": SMOOTHING_VERSION,
    }


def _is_quantized(role: str, weight: Weight) -> bool:
    match = _MATRIX.fullmatch(role)
    is_matrix = match and len(weight.shape) > 1 and match[2] not in _KEPT_AS_FLOATS
    return bool(is_matrix) and weight.columns % 32 == 0


def _smoothed(stored: Tensors, roles: dict[str, str], peaks: dict[str, Floats]) -> Tensors:
    tensors = dict(stored)
    factors: dict[str, Floats] = {}  # of each matrix's columns
    divisors: dict[str, Floats] = {}  # of the up projections' rows
    by_role = {role: name for name, role in roles.items()}
    readers: dict[str, list[str]] = defaultdict(list)
    for name, weight in stored.items():
        if not (match := _MATRIX.fullmatch(roles[name])):
            continue
        layer, role, expert = match.groups()
        if norm := next((n for n, who in _READERS.items() if re.fullmatch(who, role)), None):
            readers[f"{layer}{norm}.weight"].append(name)
        elif role.startswith("ffn_down") and _is_quantized(roles[name], weight):
            seen = peaks[f"{layer}{role}_exps.weight"][int(expert)] if expert else peaks[match[0]]
            factors[name] = vector = _balance(name, seen, _column_peaks(weight))
            up, fused = (match[0].replace("ffn_down", n) for n in ("ffn_up", "ffn_gate_up"))
            if fused in by_role:
                up, vector = fused, np.concatenate([np.ones_like(vector), vector], axis=-1)
            divisors[by_role[up]] = vector
            if bias := by_role.get(up.removesuffix("weight") + "bias"):
                tensors[bias] = _held(bias, stored[bias].floats() / vector)

    for name, weight in stored.items():
        group = readers.get(roles[name], [])
        if matrices := [
            stored[reader] for reader in group if _is_quantized(roles[reader], stored[reader])
        ]:
            widest = np.vstack([_column_peaks(matrix) for matrix in matrices]).max(axis=0)
            shared = _balance(name, peaks[roles[name]], widest)
            tensors[name] = _held(name, weight.floats() / shared)
            factors |= dict.fromkeys(group, shared)

    for name, weight in stored.items():
        scaled = _columns_scaled(weight, factors[name]) if name in factors else tensors[name]
        scaled = _rows_divided(scaled, divisors[name]) if name in divisors else scaled
        tensors |= _as_int8(scaled) if _is_quantized(roles[name], weight) else {name: scaled}
    return tensors


def _column_peaks(weight: Weight) -> Floats:
    """For each matrix of a stack."""
    height = weight.shape[-2]
    matrices = (weight.read_floats(row, row + height) for row in range(0, weight.rows, height))
    peaks = np.array([np.abs(matrix).max(axis=0) for matrix in matrices])
    return peaks.reshape(*weight.shape[:-2], -1)


def _balance(name: str, activations: Floats, weights: Floats) -> Floats:
    factors = np.sqrt(np.maximum(activations, _MIN_PEAK) / np.maximum(weights, _MIN_PEAK))
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise ModelError(f"the weights or activations at tensor {name} are not finite")
    return factors


def _held(name: str, values: Floats) -> Weight:
    rows = values.reshape(-1, values.shape[-1]).view(np.uint8)
    return Weight(name, values.shape, "F32", lambda start, stop: rows[start:stop])


def _columns_scaled(weight: Weight, factors: Floats) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        matrices = np.arange(start, stop) // weight.shape[-2]
        by_row = factors[matrices] if factors.ndim > 1 else factors
        return (weight.read_floats(start, stop) * by_row).view(np.uint8)

    return Weight(weight.name, weight.shape, "F32", read)


def _rows_divided(weight: Weight, divisors: Floats) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        by_row = divisors.reshape(-1, 1)[start:stop]
        return (weight.read_floats(start, stop) / by_row).view(np.uint8)

    return Weight(weight.name, weight.shape, "F32", read)


def _as_int8(weight: Weight) -> Tensors:
    def steps(rows: Floats) -> Floats:
        return np.asarray(np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-20) / 127)

    def codes(start: int, stop: int) -> Bytes:
        rows = weight.read_floats(start, stop)
        return np.asarray(np.rint(rows / steps(rows)), np.int8).view(np.uint8)

    def scales(start: int, stop: int) -> Bytes:
        return steps(weight.read_floats(start, stop)).view(np.uint8)

    name, rows_per_task = weight.name, _VALUES_PER_TASK // weight.columns
    return {
        name: computed(name, weight.shape, "I8", codes, _VALUES_PER_TASK),
        f"{name}_scale": computed(name, (*weight.shape[:-1], 1), "F32", scales, rows_per_task),
    }
