"""The settings of one reply, and their defaults."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

# For each number: its type, what is allowed, and that in words.
_RULES: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x <= 1e6, "a number from 0 to 1000000"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, 0 or more"),
    "top_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repeat_penalty": (Real, lambda x: 0.01 <= x <= 100, "a number from 0.01 to 100"),
    "presence_penalty": (Real, lambda x: abs(x) <= 100, "a number from -100 to 100"),
    "frequency_penalty": (Real, lambda x: abs(x) <= 100, "a number from -100 to 100"),
    "seed": (Integral, lambda x: True, "a whole number"),
    "max_tokens": (Integral, lambda x: x >= 0, "a whole number, 0 or more"),
}

_METADATA_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a reply's tokens are chosen and when it ends. None means the model's default."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None  # on tokens of the prompt and the reply
    presence_penalty: float | None = None  # these two, on tokens of the reply alone
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, (kind, allows, wanted) in _RULES.items():
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not allows(value):
                raise ValueError(f"{name} must be {wanted}, not {value!r:.40}")
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))
        if self.stop is not None:
            stop = [self.stop] if isinstance(self.stop, str) else self.stop
            if not isinstance(stop, Sequence) or not all(isinstance(s, str) and s for s in stop):
                raise ValueError("stop must be a string or a list of strings, none of them empty")
            object.__setattr__(self, "stop", tuple(stop))


def overlay(defaults: Sampling, chosen: Sampling) -> Sampling:
    return replace(defaults, **{k: v for k, v in vars(chosen).items() if v is not None})


def model_defaults(metadata: Mapping[str, Any]) -> Sampling:
    """What the model recommends, and llama.cpp's defaults where it is silent."""
    defaults = Sampling(
        temperature=0.8,
        top_k=40,
        top_p=0.95,
        min_p=0.05,
        repeat_penalty=1,
        presence_penalty=0,
        frequency_penalty=0,
    )
    for name, key in _METADATA_KEYS.items():
        value = metadata.get(key)
        if name == "top_k" and value == -1:  # another spelling of "off"
            value = 0
        with suppress(ValueError):  # a senseless recommendation is no reason to refuse a model
            defaults = overlay(defaults, Sampling(**{name: value}))
    return defaults
