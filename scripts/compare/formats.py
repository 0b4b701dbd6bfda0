#!/usr/bin/env python3
"""Tabulate each weight format's size and accuracy on a real dense model.

Only the down projections take the format, and the rest stays in float32. A small model's other
rows are no multiple of 256 long, and these are the matrices whose inputs are hardest to quantize.

"KL" is from the unquantized model. "Arithmetic" is each engine's divergence from the same file
dequantized, as in compare/accuracy.py. Exits with 1 when any type is over that budget.

    compare/formats.py MODEL -f prose.txt --calibration other.txt --llama-cpp BIN [--only FORMAT...]
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.accuracy import (
    BUDGET,
    EXACT_ATTENTION,
    Evaluation,
    add_scoring_flags,
    dequantized_logits,
    evaluate_llama_cpp,
    our_logits,
    score,
)
from compare.lib import process
from compare.lib.rounding import ROUNDERS
from runtime import ModelError
from runtime.backends.common.slices import Slice
from runtime.checkpoint.hf.folder import CONFIG_FILE, stored_tensors
from runtime.checkpoint.hf.safetensors import SINGLE_FILE
from runtime.checkpoint.json_files import read_json
from runtime.checkpoint.layer import Tensors
from runtime.checkpoint.quantized.methods import PART_TYPES
from runtime.conversion.quantize import encoded
from runtime.conversion.safetensors_writer import write_safetensors
from runtime.files import read_text
from runtime.graph import Weight
from runtime.locate import locate_model, open_checkpoint
from synthetic.make_folder import CONFIGS
from synthetic.make_gguf import TYPES


class Study:
    """What all formats share is made in `work`, unless it is there already."""

    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self._args, self._work = args, work
        self._source = open_checkpoint(locate_model(args.model))
        self._text = work / "text"
        self._text.write_text(read_text(args.file), "utf-8")
        self._floats = self._converted("f32")
        if not (saved := work / "original.logits").exists():
            evaluate_llama_cpp(args, self._floats, self._text, *EXACT_ATTENTION)
            (work / "logits").rename(saved)
        self._original = Evaluation.read(saved)

    def print_row(self, kind: str) -> bool:
        """Returns whether the format is within budget."""
        with tempfile.TemporaryDirectory(dir=self._work) as scratch:
            make = self._gguf if kind in TYPES else self._folder
            model = make(kind, Path(scratch) / kind)
            _, ours = our_logits(self._args, model, self._original)
            cells = [kind.upper(), *(f"{bits:.2f}" for bits in bits_per_weight(model))]
            cells.append(f"{score(self._original.logits(), ours)[0]:.3g}")
            ratio = 0.0
            if kind in TYPES:
                exact = list(dequantized_logits(self._args, model, self._text))
                theirs = evaluate_llama_cpp(self._args, model, self._text).logits()
                errors = [score(exact, logits)[0] for logits in (ours, theirs)]
                ratio = errors[0] / errors[1]
                cells += [*(f"{error:.2e}" for error in errors), f"{ratio:.2f}"]
        print("|", " | ".join(cells + [""] * (7 - len(cells))), "|", flush=True)
        return ratio <= BUDGET

    def _converted(self, kind: str, *flags: str | Path) -> Path:
        if not (output := self._work / f"all-{kind}").exists():
            convert = (sys.executable, "-m", "runtime.convert", self._source.path.absolute())
            process.run([*convert, "-o", output, "--type", kind, *flags])
        return output

    def _gguf(self, kind: str, output: Path) -> Path:
        tools, threads = self._args.llama_cpp, str(self._args.threads)
        if not (importance := self._work / "imatrix.gguf").exists():
            files = ("-m", self._floats, "-f", self._args.calibration, "-o", importance)
            process.run([tools / "llama-imatrix", *files, "-t", threads, "--no-ppl"])
        # The first pattern that matches wins. Patterns count only under a quantized label.
        types = ("--tensor-type", f"ffn_down={kind}", "--tensor-type", "weight=f32")
        flags = ("--imatrix", importance, "--pure", *types)
        process.run([tools / "llama-quantize", *flags, self._floats, output, "q8_0", threads])
        found = {weight.type for weight in open_checkpoint(output).tensors.values()}
        if found != {"F32", kind.upper()}:
            raise process.EngineError(f"asked for {kind}, llama-quantize wrote {sorted(found)}")
        return output

    def _folder(self, kind: str, output: Path) -> Path:
        tensors = {name: encoded(w, "F32") for name, w in stored_tensors(self._source).items()}
        for name in [name for name in tensors if name.endswith("down_proj.weight")]:
            if kind == "w8a8":
                tensors |= self._smoothed(name, tensors)
                continue
            for last, (type_name, values) in ROUNDERS[kind](tensors.pop(name).floats()).items():
                tensors[name.removesuffix("weight") + last] = held(type_name, values)
        shutil.copytree(self._source.path, output, ignore=shutil.ignore_patterns("*.safetensors*"))
        write_safetensors(tensors, output / SINGLE_FILE)
        config = read_json(output / CONFIG_FILE) | {"quantization_config": CONFIGS[kind]}
        (output / CONFIG_FILE).write_text(json.dumps(config))
        return output

    def _smoothed(self, down: str, floats: Tensors) -> Tensors:
        """`runtime.convert`'s down projection, and an up projection that divides its input."""
        folder = self._converted("w8a8", "--calibration", self._args.calibration)
        converted = open_checkpoint(folder)
        parts, up = stored_tensors(converted, PART_TYPES), down.replace("down_proj", "up_proj")
        # Each row's divisor is what is left of its scale once the norm's share is taken out.
        norm = down.replace("mlp.down_proj", "post_attention_layernorm")
        rows = floats[up].floats()
        peaks = np.abs(rows * floats[norm].floats() / parts[norm].floats()).max(1, keepdims=True)
        divided = rows * (127 * parts[f"{up}_scale"].floats() / peaks)
        return {name: parts[name] for name in (down, f"{down}_scale")} | {up: held("F32", divided)}


def held(type_name: str, matrix: NDArray[Any]) -> Weight:
    rows = np.ascontiguousarray(matrix).view(np.uint8)
    return Weight("", matrix.shape, type_name, lambda start, stop: rows[start:stop])


def bits_per_weight(path: Path) -> tuple[float, float]:
    """Of the down projections: in the file, and packed."""
    model = open_checkpoint(path)
    stored = downs = [w for name, w in model.tensors.items() if name.endswith("ffn_down.weight")]
    if path.is_dir():
        stored = [w for name, w in stored_tensors(model, PART_TYPES).items() if "down_proj" in name]
    eighths = sum(weight.rows * weight.columns for weight in downs) / 8
    packed = sum(Slice.of(weight, 0).nbytes for weight in downs)
    return sum(weight.nbytes for weight in stored) / eighths, packed / eighths


def main() -> None:
    known = [*TYPES, *CONFIGS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a safetensors folder or Hugging Face id")
    add("--calibration", type=Path, required=True, help="text for the imatrix and for W8A8")
    add("--only", nargs="+", choices=known, default=known, metavar="FORMAT", help=", ".join(known))
    add("--work", type=Path, help="a folder that keeps shared files for runs on the same inputs")
    add_scoring_flags(parser)
    args = parser.parse_args()
    args.calibration, args.llama_cpp = args.calibration.absolute(), args.llama_cpp.absolute()

    print("| Format | Bits | Packed | KL | Arithmetic | llama.cpp's | Ratio |")
    print("| --- |" + " ---: |" * 6)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            study = Study(args, (args.work or Path(scratch)).absolute())
            passed = [study.print_row(kind) for kind in args.only]
    except (ModelError, OSError, ValueError, process.EngineError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
