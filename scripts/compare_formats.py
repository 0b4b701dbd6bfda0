#!/usr/bin/env python3
"""Tabulate each weight format's size and accuracy on a small stand-in model.

llama-quantize turns a random float32 llama into each GGUF type, and compare_accuracy.py scores
both engines on that file. Safetensors formats, which llama.cpp does not read, hold random codes
and are scored against our own float32 run. Exits with 1 when any type is over budget.

    compare_formats.py -f prose.txt --llama-cpp BIN [FORMAT...]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import compare_accuracy
import make_synthetic_folder
from comparison import process
from make_synthetic_gguf import SHAPES, TYPES, write_model
from runtime import LLM
from runtime.backends.cpu.recipe import Slice
from runtime.checkpoint import open_checkpoint
from runtime.checkpoint.hf_folder import stored_tensors
from runtime.checkpoint.hf_quantization import PART_TYPES
from runtime.files import read_text

SHAPE = SHAPES["small"]
CONTEXT, CHUNKS = 512, 3


def bits_per_weight(path: Path) -> tuple[float, float]:
    """Of the layers' matrices: in the file, and packed."""
    model = open_checkpoint(path)
    matrices = [w for n, w in model.tensors.items() if n.startswith("blk.") and len(w.shape) > 1]
    stored = matrices
    if path.is_dir():
        stored = [w for name, w in stored_tensors(model, PART_TYPES).items() if "_proj" in name]
    eighths = sum(w.rows * w.columns for w in matrices) / 8
    packed = sum(Slice.of(weight, 0).nbytes for weight in matrices)
    return sum(w.nbytes for w in stored) / eighths, packed / eighths


def quantize(args: argparse.Namespace, scratch: Path, kind: str) -> Path:
    source, importance, output = (scratch / f"{name}.gguf" for name in ("f32", "imatrix", kind))
    if not source.exists():
        write_model(str(source), SHAPE, "f32")
        files = ("-m", source, "-f", args.file, "-o", importance)
        process.run([args.llama_cpp / "llama-imatrix", *files, "--chunks", str(CHUNKS)])
    # The label names a recipe, whose usual type may be another: IQ2_S's is IQ2_XS.
    label = "mxfp4_moe" if kind == "mxfp4" else kind
    types = ("--pure", "--tensor-type", f"blk={kind}")
    ends = ("--token-embedding-type", "f32", "--output-tensor-type", "f32")
    flags = ("--imatrix", importance, *types, *ends)
    process.run([args.llama_cpp / "llama-quantize", *flags, source, output, label])
    if (found := {w.type for w in open_checkpoint(output).tensors.values()}) != {
        "F32",
        kind.upper(),
    }:
        raise process.EngineError(f"asked for {kind}, llama-quantize wrote {sorted(found)}")
    return output


def gguf_divergences(args: argparse.Namespace, model: Path) -> list[float]:
    """Ours, then llama.cpp's."""
    flags = ("-f", args.file, "--llama-cpp", args.llama_cpp, f"-c={CONTEXT}", f"--chunks={CHUNKS}")
    command = [sys.executable, compare_accuracy.__file__, model, *flags]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if not (cells := re.findall(r"\| (\d\S*) \| \S+% \|", result.stdout)):
        raise process.EngineError(result.stderr.strip())
    return list(map(float, cells))


def folder_divergence(folder: Path, text: str) -> float:
    def logits(quantize: str | None) -> list[compare_accuracy.Logits]:
        with LLM(folder, context=CONTEXT, quantize=quantize) as llm:
            tokens = llm.tokenizer.encode(text)
            chunks = (tokens[i * CONTEXT :][:CONTEXT] for i in range(CHUNKS))
            return [llm.logits(c)[CONTEXT // 2 : -1].copy() for c in chunks if len(c) == CONTEXT]

    return compare_accuracy.score(logits("f32"), iter(logits(None)))[0]


def print_row(args: argparse.Namespace, scratch: Path, kind: str) -> bool:
    """Returns whether the format is within budget."""
    ratio = 0.0
    if kind in TYPES:
        model = quantize(args, scratch, kind)
        ours, theirs = gguf_divergences(args, model)
        ratio = ours / theirs
        accuracy = f"{ours:.2e} | {theirs:.2e} | {ratio:.2f}"
    else:
        make_synthetic_folder.write_folder(model := scratch / kind, SHAPE, kind)
        accuracy = f"{folder_divergence(model, read_text(args.file)):.2e} | |"
    stored, packed = bits_per_weight(model)
    print(f"| {kind.upper()} | {stored:.2f} | {packed:.2f} | {accuracy} |", flush=True)
    return ratio <= compare_accuracy.BUDGET


def main() -> None:
    known = [*TYPES, *make_synthetic_folder.CONFIGS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"of {', '.join(known)}")
    parser.add_argument("-f", dest="file", type=Path, required=True, help="the text to score")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="BIN")
    args = parser.parse_args()
    if unknown := set(args.formats) - set(known):
        parser.error(f"unknown format {min(unknown)}")
    args.file, args.llama_cpp = args.file.absolute(), args.llama_cpp.absolute()

    print("| Format | Bits in the file | Bits packed | KL | llama.cpp's KL | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            kinds = dict.fromkeys(args.formats or known)
            passed = [print_row(args, Path(scratch), kind) for kind in kinds]
    except (OSError, process.EngineError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
