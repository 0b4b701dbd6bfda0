"""The flags that several commands share, in llama.cpp's spelling."""

import codecs
import json
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from runtime.backends.common.options import DEVICES
from runtime.cli.common import Parser
from runtime.cli.llama_cpp.combine import OFF, ON
from runtime.cli.llama_cpp.translate import translate
from runtime.cli.screen import note
from runtime.engine import Sampling
from runtime.engine.sampling import RANDOM_SEED, SAMPLERS, sampler_named
from runtime.files import read_input
from runtime.loader import REASONING_FORMATS, ROPE_SCALINGS, SPECULATION, Loader
from runtime.responder.thinking import overlay_variables, thinking_variables

_DISK_CACHE_GIB = 8


def parse(parser: Parser) -> Namespace:
    """The command line and the environment, in our spelling or in llama.cpp's."""
    try:
        words, notes = translate(sys.argv[1:], os.environ, parser.flags)
    except ValueError as error:
        parser.error(str(error))
    args = parser.parse_args(words)
    for line in notes:
        note(f"note: {line}")
    return args


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"needs a whole number, {least} or more, not {text!r}")
        return int(text)

    return number


def _or_default(least: int) -> Callable[[str], int | None]:
    """llama.cpp asks for a default with a number just below the range, such as `-n -1`."""
    return lambda text: None if text in ("-1", "-2", str(least - 1)) else at_least(least)(text)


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


def _top_k(text: str) -> int:
    return _or_default(0)(text) or 0


def _seed(text: str) -> int | None:
    """llama.cpp's logs and settings spell a random one as the largest."""
    return None if text == str(RANDOM_SEED) else _or_default(0)(text)


def _override(text: str) -> tuple[str, Any]:
    readers: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "str": str}
    readers["bool"] = {"true": True, "false": False}.__getitem__
    key, _, typed = text.partition("=")
    kind, _, value = typed.partition(":")
    try:
        return key, readers[kind](value)
    except (KeyError, ValueError):
        problem = f"needs KEY=TYPE:VALUE, of type int, float, bool or str, not {text!r:.80}"
        raise ArgumentTypeError(problem) from None


def _bias(text: str) -> tuple[int, float]:
    if not (match := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", text)):
        raise ArgumentTypeError(f"needs a token id and a bias, as in 15043-1.5, not {text!r:.40}")
    return int(match[1]), float(match[2])


def _switch(text: str) -> bool | None:
    if text not in (*ON, *OFF, "auto", "-1"):
        raise ArgumentTypeError(f"needs on, off or auto, not {text!r:.40}")
    return text in ON if text in (*ON, *OFF) else None


def _samplers(text: str) -> list[str]:
    """Those that we lack are off, unless a flag that is refused turns them on."""
    names = re.findall(r"[^;,\s]+", text)
    for name in names:
        if not sampler_named(name) and name not in _ABSENT_SAMPLERS:
            raise ArgumentTypeError(f"needs some of {';'.join(SAMPLERS)}, not {name!r:.40}")
    return list(dict.fromkeys(filter(None, map(sampler_named, names))))


_ABSENT_SAMPLERS = ("adaptive_p", "adaptive-p", "a", "tfs_z", "tfs", "f", "infill", "i")
# What these mean in llama.cpp depends on its order of samplers, and on its window.
_ORDERED = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")

# For each number of `Sampling`: its flags, its parser and its help.
SAMPLING_FLAGS: dict[str, tuple[tuple[str, ...], Callable[[str], Any], str]] = {
    "max_tokens": (("-n", "--n-predict"), _or_default(0), "most tokens in a reply"),
    "temperature": (("--temp",), float, "0 always takes the likeliest token"),
    "top_k": (("--top-k",), _top_k, "0 is off"),
    "top_p": (("--top-p",), float, "1 is off"),
    "min_p": (("--min-p",), float, "0 is off"),
    "typical_p": (("--typical",), float, "1 is off"),
    "top_n_sigma": (("--top-n-sigma",), float, "0 or -1 is off"),
    "xtc_probability": (("--xtc-probability",), float, "0 is off"),
    "xtc_threshold": (("--xtc-threshold",), float, "default: 0.1"),
    "repeat_penalty": (("--repeat-penalty",), float, "1 is off"),
    "repeat_last_n": (("--repeat-last-n",), int, "tokens that penalties count (64); -1 is all"),
    "presence_penalty": (("--presence-penalty",), float, "0 is off"),
    "frequency_penalty": (("--frequency-penalty",), float, "0 is off"),
    "dry_multiplier": (("--dry-multiplier",), float, "0 is off"),
    "dry_base": (("--dry-base",), float, "default: 1.75"),
    "dry_allowed_length": (("--dry-allowed-length",), int, "default: 2"),
    "dry_penalty_last_n": (("--dry-penalty-last-n",), int, "default: 64; -1 is all"),
    "reasoning_budget": (("--reasoning-budget",), int, "most tokens of reasoning; -1 is no limit"),
    "seed": (("-s", "--seed"), _seed, "random unless given"),
}


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", help="a GGUF file, a safetensors folder or a Hugging Face id")
    add("-hf", "--hf-repo", dest="hf", metavar="REPO[:QUANT]", help="a GGUF from Hugging Face")
    add("--offline", action="store_true", help="never use the network")
    add("--quantize", metavar="TYPE", help="quantize while loading, to q8_0 for example")
    add("--lora", action="append", metavar="PATH", help="an adapter: a PEFT folder or a GGUF")
    add(
        "--override-kv",
        type=_override,
        action="append",
        metavar="KEY=TYPE:VALUE",
        help="replaces a key of the model's metadata",
    )

    count: dict[str, Any] = {"type": _or_default(1), "metavar": "N"}
    add = parser.add_argument_group("machine").add_argument
    add("-t", "--threads", **count, help="default: the usable physical cores")
    add("--tensor-parallel", **count, help="default: the NUMA nodes in use")
    add("--device", default="auto", help=f"{DEVICES}; auto takes a usable GPU")
    add("--memory", type=float, metavar="GIB", help="the most to use; default: what is available")
    add("--gpu-memory", type=float, metavar="GIB", help="default: all that is free")
    add("--deterministic", action="store_true", help="the same logits whatever else runs (CPU)")
    add("--all-rows", action="store_true", help="compute a prompt's rows that nothing reads, too")

    add = parser.add_argument_group("context").add_argument
    add("-c", "--ctx-size", dest="context", **count, help="tokens in the cache, for all requests")
    add("--max-model-len", **count, help="tokens in one sequence; default: the model's own limit")
    add("-ub", "--ubatch-size", dest="chunk", **count, help="tokens in a chunk of prefill")
    add("--kv-type", choices=("f16", "q8_0"), default="f16", help="default: %(default)s")
    add("--rope-scaling", choices=ROPE_SCALINGS, help="default: the model's")
    add("--rope-scale", type=float, metavar="N", help="how many times it extends the context")
    add("--rope-freq-base", type=float, metavar="N", help="default: the model's")
    add("--yarn-orig-ctx", type=at_least(1), metavar="N", help="the context that YaRN extends")


def add_draft_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add("--speculate", choices=SPECULATION, help="default: auto, the best source of guesses")
    add("-md", "--model-draft", metavar="MODEL", help="a small model, or an MTP head")


def add_reply_flags(parser: ArgumentParser) -> None:
    """For the commands that generate. Those that measure take no short cuts."""
    add_draft_flags(parser)
    add = parser.add_argument_group("disk cache").add_argument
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
    add = group.add_argument
    for name, (flags, read, about) in SAMPLING_FLAGS.items():
        add(*flags, dest=name, type=read, metavar="N", help=about)
    add("--samplers", type=_samplers, metavar="A;B", help="which apply, and in what order")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--dry-sequence-breaker", **many, metavar="TEXT", help="in place of the usual; or none")
    add("-l", "--logit-bias", **many, type=_bias, metavar="ID+N", help="or ID-N, or ID-inf")
    add("-r", "--reverse-prompt", **many, metavar="TEXT", help="ends the answer")
    add("--ignore-eos", action="store_const", const=True, help="go on past an end token")
    add("--reasoning-budget-message", metavar="TEXT", help="written when the budget is spent")

    add = parser.add_argument_group("format").add_mutually_exclusive_group().add_argument
    about = "answer in JSON that fits this schema; {} allows any"
    add("-j", "--json-schema", type=json_object, metavar="SCHEMA", help=about)
    add("-jf", "--json-schema-file", type=Path, metavar="FILE")
    add("--grammar", metavar="TEXT", help="hold the answer to this GBNF or Lark grammar")
    add("--grammar-file", type=Path, metavar="FILE")


def add_template_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("chat template").add_argument
    add("--chat-template", metavar="JINJA", help="replaces the model's template; also a name")
    add("--chat-template-file", type=Path, metavar="FILE", help="the same, from a file")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="its variables")
    add("-rea", "--reasoning", type=_switch, metavar="on|off|auto", help="whether the model thinks")
    add("--reasoning-effort", metavar="LEVEL", help="such as low or high")
    add("--reasoning-preserve", action=BooleanOptionalAction, help="keep that of earlier turns")
    add(
        "--reasoning-format",
        choices=REASONING_FORMATS,
        default="auto",
        help="none leaves the reasoning in the answer, and deepseek-legacy repeats it there",
    )


def loader_from(args: Namespace, *, several_adapters: bool = False) -> Loader:
    if len(args.lora or ()) > 1 and not several_adapters:  # llama.cpp would add them up
        raise ValueError("this command applies one --lora; only the server chooses among several")
    options = {f.name: getattr(args, f.name) for f in fields(Loader) if f.name in args}
    options["override_kv"] = dict(args.override_kv) if args.override_kv else None
    if "reasoning" in args:
        options["chat_template_kwargs"] = _variables(args) or None
    return Loader(**options)


def _variables(args: Namespace) -> dict[str, Any]:
    effort = None if args.reasoning_effort == "default" else args.reasoning_effort
    variables = thinking_variables(args.reasoning, effort)
    if (keep := args.reasoning_preserve) is not None:
        drops = ("clear_thinking", "truncate_history_thinking", "drop_thinking")
        variables |= {"preserve_thinking": keep, **dict.fromkeys(drops, not keep)}
    return overlay_variables(variables, args.chat_template_kwargs or {})


def sampling_from(args: Namespace) -> Sampling:
    numbers = {name: getattr(args, name) for name in SAMPLING_FLAGS}
    order = SAMPLERS if any(numbers[name] is not None for name in _ORDERED) else None
    schema, breakers = args.json_schema, args.dry_sequence_breaker
    if path := args.json_schema_file:
        try:
            schema = json_object(read_input(path))
        except ArgumentTypeError as error:
            raise ValueError(f"{path} {error}") from None
    return Sampling(
        **numbers,
        samplers=order if args.samplers is None else args.samplers,
        dry_sequence_breakers=[b for b in breakers if b and b != "none"] if breakers else None,
        logit_bias=dict(args.logit_bias) or None,
        stop=[text for text in args.reverse_prompt if text] or None,
        ignore_eos=args.ignore_eos,
        reasoning_budget_message=args.reasoning_budget_message,
        json_schema=schema,
        grammar=read_input(args.grammar_file) if args.grammar_file else args.grammar or None,
    )
