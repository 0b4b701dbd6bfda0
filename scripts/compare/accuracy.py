#!/usr/bin/env python3
"""Compare accuracy with llama.cpp: mean KL divergence from a float32 reference.

Both engines run the same GGUF on the same tokens. With --checkpoint the reference is transformers
on the original weights, which is the budget for Q8_0. Without it, the reference is the GGUF
itself, dequantized to float32 by llama-quantize and run by llama.cpp with a float32 cache, so
that only the engines' own arithmetic counts. Exits with 1 when ours is over budget.

    compare/accuracy.py model.gguf -f prose.txt --llama-cpp BIN [--checkpoint FOLDER_OR_ID]
"""

import argparse
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.lib import process
from runtime import LLM, ModelError
from runtime.files import read_text
from runtime.machine import read_machine

BUDGET = 1.2  # times llama.cpp's divergence
# llama-perplexity stores nothing below the top logit less 16. All engines get the same floor.
LOGIT_RANGE = 16
EXACT_ATTENTION = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")

Logits = NDArray[np.float32]  # [scored positions, vocabulary]


@dataclass(frozen=True)
class Evaluation:
    """What llama-perplexity saves. It cuts the text into chunks and scores each second half."""

    chunks: list[list[int]]
    records: NDArray[np.void]  # [chunk, scored position]
    vocab_size: int

    @classmethod
    def read(cls, path: Path) -> "Evaluation":
        header = struct.Struct("<8s3i")
        with path.open("rb") as file:
            head = file.read(header.size)
            if len(head) < header.size:
                raise ValueError("the text is too short: llama-perplexity needs twice -c in tokens")
            _, context, vocab_size, count = header.unpack(head)
            tokens = np.fromfile(file, "<i4", count * context).reshape(count, context)
            codes = ("codes", "<u2", vocab_size + vocab_size % 2)
            records = np.fromfile(file, [("scale", "<f4"), ("offset", "<f4"), codes])
        return cls(tokens.tolist(), records.reshape(count, -1), vocab_size)

    @property
    def scored(self) -> slice:
        return slice(len(self.chunks[0]) // 2, -1)

    def logits(self) -> Iterator[Logits]:
        for chunk in self.records:
            yield chunk["codes"][:, : self.vocab_size] * chunk["scale"][:, None]


def evaluate_llama_cpp(
    args: argparse.Namespace, model: Path, text: Path, *flags: str
) -> Evaluation:
    saved = text.with_name("logits")
    sizes = f"-c {args.context} -b {args.context} --chunks {args.chunks} -t {args.threads}".split()
    files = ("-m", model, "-f", text, "--kl-divergence-base", saved)
    process.run([args.llama_cpp / "llama-perplexity", *files, *sizes, "--no-escape", *flags])
    return Evaluation.read(saved)


def dequantized_logits(args: argparse.Namespace, model: Path, text: Path) -> Iterator[Logits]:
    floats = text.with_name("dequantized.gguf")
    quantize = args.llama_cpp / "llama-quantize"
    process.run([quantize, "--allow-requantize", "--pure", model, floats, "f32"])
    return evaluate_llama_cpp(args, floats, text, *EXACT_ATTENTION).logits()


def our_logits(
    args: argparse.Namespace, model: Path, theirs: Evaluation
) -> tuple[list[list[int]], list[Logits]]:
    """The chunks as llama-perplexity ran them, and our logits for the positions that it scored."""
    with LLM(model, threads=args.threads, context=args.context) as llm:
        # llama-perplexity saves the tokens before it puts BOS at the start of each chunk.
        start = llm.tokenizer.encode("")[:1]
        chunks = [start + chunk[len(start) :] for chunk in theirs.chunks]
        return chunks, [llm.logits(chunk)[theirs.scored].copy() for chunk in chunks]


def transformers_logits(checkpoint: str, chunks: list[list[int]], scored: slice) -> list[Logits]:
    import torch
    from transformers import AutoModelForCausalLM

    def widen(layer: torch.nn.Module, *_: object) -> None:
        layer.float()

    def release(layer: torch.nn.Module, *_: object) -> None:
        layer.to("meta")

    # Only the running layer is in float32, so the chunks must pass through it together.
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="auto")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(release)
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        widen(part)
    with torch.no_grad():
        return list(model(torch.tensor(chunks), use_cache=False).logits[:, scored].numpy())


def log_probabilities(logits: Logits) -> NDArray[np.float64]:
    shifted = np.maximum(logits - logits.max(), -LOGIT_RANGE).astype(np.float64)
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def score(reference: Iterable[Logits], candidate: Iterable[Logits]) -> tuple[float, float]:
    """Mean KL divergence, and the share of positions with the same top token."""
    divergences, agreements = [], []
    for pair in zip(*map(chain.from_iterable, (reference, candidate)), strict=True):
        expected, actual = map(log_probabilities, pair)
        divergences.append((np.exp(expected) * (expected - actual)).sum())
        agreements.append(expected.argmax() == actual.argmax())
    return float(np.mean(divergences)), float(np.mean(agreements))


def compare(args: argparse.Namespace, scratch: Path) -> float:
    """Prints the table and returns our divergence over llama.cpp's."""
    text = scratch / "text"
    text.write_text(read_text(args.file), "utf-8")
    theirs = evaluate_llama_cpp(args, args.model, text)
    chunks, ours = our_logits(args, args.model, theirs)
    if args.checkpoint:
        reference = transformers_logits(args.checkpoint, chunks, theirs.scored)
    else:
        reference = list(dequantized_logits(args, args.model, text))

    scores = {"hybrid-runtime": score(reference, ours)}
    scores["llama.cpp"] = score(reference, theirs.logits())
    against = "transformers in float32" if args.checkpoint else "the same file in float32"
    print(f"{args.model.name}, {theirs.records.size} tokens, against {against}\n")
    print("| Engine | Mean KL divergence | Same top token |\n| --- | ---: | ---: |")
    for name, (divergence, agreement) in scores.items():
        print(f"| {name} | {divergence:.3g} | {agreement:.1%} |")
    return scores["hybrid-runtime"][0] / max(scores["llama.cpp"][0], sys.float_info.epsilon)


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", dest="file", type=Path, required=True, help="the text to score")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="BIN")
    parser.add_argument("-c", dest="context", type=int, default=512, help="tokens a chunk (512)")
    parser.add_argument("--chunks", type=int, default=3, help="at most this many (3)")
    parser.add_argument("-t", dest="threads", type=int, default=read_machine().usable_threads)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, metavar="GGUF")
    parser.add_argument("--checkpoint", help="the safetensors folder or Hugging Face id")
    add_scoring_flags(parser)
    args = parser.parse_args()
    args.model, args.llama_cpp = args.model.absolute(), args.llama_cpp.absolute()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            ratio = compare(args, Path(scratch))
    except (ModelError, OSError, ValueError, process.EngineError) as error:
        sys.exit(f"error: {error}")
    print(f"\n{ratio:.2f} times llama.cpp's divergence; the budget is {BUDGET}")
    sys.exit(0 if ratio <= BUDGET else 1)


if __name__ == "__main__":
    main()
