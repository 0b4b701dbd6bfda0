"""The flags that several commands share, in llama.cpp's spelling."""

import codecs
import json
import os
import sys
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from runtime.backends.common.options import DEVICES
from runtime.engine import Sampling
from runtime.loader import SPECULATION, Loader

_DISK_CACHE_GIB = 8


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"needs a whole number, {least} or more, not {text!r}")
        return int(text)

    return parse


def _or_default(least: int) -> Callable[[str], int | None]:
    """llama.cpp asks for a default with a number just below the range, such as `-n -1`."""
    return lambda text: None if text in ("-1", str(least - 1)) else at_least(least)(text)


def json_object(text: str) -> dict[str, Any]:
    """The text often comes from `$(cat FILE)`, with the file's byte-order mark."""
    try:
        value = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        if os.path.isfile(text):  # noqa: PTH113 (Path's raises for a long name)
            raise ArgumentTypeError(f'needs the JSON itself, as in "$(cat {text})"') from None
        if os.fsencode(text).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ArgumentTypeError("is UTF-16; save the file as UTF-8") from None
        raise ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError("needs a JSON object")
    return value


# For each field of `Sampling`: its flags, its parser and its help.
SAMPLING_FLAGS: dict[str, tuple[tuple[str, ...], Callable[[str], Any], str]] = {
    "max_tokens": (("-n", "--n-predict"), _or_default(0), "most tokens in a reply"),
    "temperature": (("--temp",), float, "0 always takes the likeliest token"),
    "top_k": (("--top-k",), int, "0 is off"),
    "top_p": (("--top-p",), float, "1 is off"),
    "min_p": (("--min-p",), float, "0 is off"),
    "repeat_penalty": (("--repeat-penalty",), float, "1 is off"),
    "presence_penalty": (("--presence-penalty",), float, "0 is off"),
    "frequency_penalty": (("--frequency-penalty",), float, "0 is off"),
    "seed": (("-s", "--seed"), _or_default(0), "random unless given"),
}

# Tuning flags of llama.cpp and ik_llama.cpp: their spellings, their values and why none is needed.
_PASTED_FLAGS: list[tuple[tuple[str, ...], int | str | None, str]] = [
    (("-fa", "--flash-attn"), "?", "attention is always tiled"),
    (("--jinja",), 0, "the model's chat template is always used"),
    (("-fmoe",), 0, "experts are always fused"),
    (("-mla",), None, "the form of latent attention is chosen for each step"),
    (("-ngl", "--gpu-layers", "--n-gpu-layers"), None, "layers are placed by --device"),
    (("-cmoe", "--cpu-moe"), 0, "experts that do not fit a GPU run on the CPU"),
    (("--no-mmap",), 0, "weights are always read into memory"),
]


class _Ignore(Action):
    def __call__(
        self, parser: object, args: object, value: object, flag: str | None = None
    ) -> None:
        print(f"note: {flag} is ignored: {self.const}", file=sys.stderr)


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", help="a GGUF file, a safetensors folder or a Hugging Face id")
    add("-hf", "--hf-repo", dest="hf", metavar="REPO[:QUANT]", help="a GGUF from Hugging Face")
    add("--offline", action="store_true", help="never use the network")
    add("--quantize", metavar="TYPE", help="quantize while loading, to q8_0 for example")
    add("--lora", action="append", metavar="PATH", help="an adapter: a PEFT folder or a GGUF")

    count: dict[str, Any] = {"type": _or_default(1), "metavar": "N"}
    add = parser.add_argument_group("machine").add_argument
    add("-t", "--threads", **count, help="default: the usable physical cores")
    add("--tensor-parallel", **count, help="default: the NUMA nodes in use")
    add("--device", default="auto", help=f"{DEVICES}; auto takes a usable GPU")
    add("--gpu-memory", type=float, metavar="GIB", help="default: all that is free")
    add("--deterministic", action="store_true", help="the same logits whatever else runs (CPU)")

    add = parser.add_argument_group("context").add_argument
    add("-c", "--ctx-size", dest="context", **count, help="tokens in the cache, for all requests")
    add("--max-model-len", **count, help="tokens in one sequence; default: the model's own limit")
    add("-ub", "--ubatch-size", dest="chunk", **count, help="tokens in a chunk of prefill")
    add("--kv-type", choices=("f16", "q8_0"), default="f16", help="default: %(default)s")

    for names, values, reason in _PASTED_FLAGS:
        options: dict[str, Any] = {"nargs": values, "const": reason, "help": SUPPRESS}
        if values == "?":
            options["choices"] = ("on", "off", "auto", "0", "1", reason)
        parser.add_argument(*names, action=_Ignore, default=SUPPRESS, **options)


def add_reply_flags(parser: ArgumentParser) -> None:
    """For the commands that generate. Those that measure take no short cuts."""
    add = parser.add_argument_group("speculation and the disk cache").add_argument
    add("--speculate", choices=SPECULATION, help="default: lookup, or draft with -md")
    add("-md", "--model-draft", metavar="MODEL", help="a small model with the same vocabulary")
    add(
        "--disk-cache",
        type=float,
        default=_DISK_CACHE_GIB,
        metavar="GIB",
        help="most disk for keeping conversations across restarts; default: %(default)s",
    )
    add(
        "--no-disk-cache",
        dest="disk_cache",
        action="store_const",
        const=0,
        help="neither read nor write it",
    )


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (defaults come from the model where it has them)")
    for name, (flags, parse, about) in SAMPLING_FLAGS.items():
        group.add_argument(*flags, dest=name, type=parse, metavar="N", help=about)


def add_template_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("chat template").add_argument
    add("--chat-template-file", type=Path, metavar="FILE", help="replaces the model's template")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="its variables")


def loader_from(args: Namespace, *, several_adapters: bool = False) -> Loader:
    if len(args.lora or ()) > 1 and not several_adapters:  # llama.cpp would add them up
        raise ValueError("this command applies one --lora; only the server chooses among several")
    return Loader(**{f.name: getattr(args, f.name) for f in fields(Loader) if f.name in args})


def sampling_from(args: Namespace) -> Sampling:
    return Sampling(**{name: getattr(args, name) for name in SAMPLING_FLAGS})
