"""The GGUF name of a pre-tokenizer described in a tokenizer.json."""

import json
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from runtime.text.byte_bpe import split_steps
from runtime.text.pretokenizers import GPT2_SPLIT, PRE_TOKENIZERS

# One rule has many spellings, so rules are compared by how they cut this text. It holds
# something for every clause of every known rule.
_SAMPLE = (
    "It's HE'LL we'Re they've I'd I'M don't camelCase HTTPServer ǅx a1b22 333 4444 1234567890 ²³ "
    "x  1   2\t3 \t y\n\nz \n \n\r\n  w.\n\n/a!/\n/ ...b (c) _d $e+f=`g` <h>|~^ «i» “j” 3.14,15 "
    "e\u0301\u0301t \u0301! naïve Ünï ПРИвет мир नमस्ते ไทย عربى ١٢٣٤ 中文abc漢字 "
    "ひらがなカタ 한국어 ，。！a １２３４ 🙂🙂 €5 \u00a0k\u3000l \x00\x1f m"
    + " " * 600
    + "9" * 40
    + "n" * 80
    + "  "
)


def recognise_pre_tokenizer(steps: list[dict[str, Any]], ignore_merges: bool, add_bos: bool) -> str:
    cuts = _cuts([built for step in steps for built in _build(step)])
    alike = [n for n, rules in PRE_TOKENIZERS.items() if _cuts(split_steps(rules.splits)) == cuts]
    if not alike:
        raise ValueError(f"unsupported pre-tokenizer {json.dumps(steps)[:300]}")

    def mismatches(name: str) -> tuple[bool, bool]:
        rules = PRE_TOKENIZERS[name]
        return rules.ignore_merges != ignore_merges, rules.add_bos != add_bos

    return min(alike, key=mismatches)


def _build(step: dict[str, Any]) -> list[Any]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return split_steps([GPT2_SPLIT] if step.get("use_regex", True) else [])
        case {"type": "Digits", "individual_digits": individual}:
            return [pre_tokenizers.Digits(individual)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated" | "Removed"}:
            behavior, invert = step["behavior"].lower(), step.get("invert", False)
            try:
                return [pre_tokenizers.Split(tokenizers.Regex(pattern), behavior, invert)]
            except Exception:  # the library raises nothing narrower
                raise ValueError(f"the pre-tokenizer pattern {pattern!r} is invalid") from None
    raise ValueError(f"unsupported pre-tokenizer step {json.dumps(step)[:300]}")


def _cuts(steps: list[Any]) -> list[str]:
    return [word for word, _ in pre_tokenizers.Sequence(steps).pre_tokenize_str(_SAMPLE)]
