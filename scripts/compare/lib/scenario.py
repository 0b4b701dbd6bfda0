"""What is measured, named `KIND`, `KIND:SIZE` or `prefill:SIZE@DEPTH`."""

import re
from dataclasses import dataclass

_DEFAULT_SIZES = {"prefill": 512, "decode": 0, "parallel": 8, "start": 1, "reply": 32}
_LOADS = ("load", "cold")  # which take no size


@dataclass(frozen=True)
class Scenario:
    kind: str
    size: int  # prompt tokens, tokens already in the context, or sequences
    before: int = 0  # tokens in the context before a prefill

    @classmethod
    def parse(cls, name: str) -> "Scenario":
        found = re.fullmatch(r"([a-z]+)(?::([0-9]*))?(?:@([0-9]+))?", name)
        kind, digits, before = found.groups() if found else ("", "", "")
        if name in _LOADS:
            return cls(name, 0)
        if kind not in _DEFAULT_SIZES or (before and kind != "prefill"):
            raise ValueError(f"unknown scenario {name!r}")
        size = int(digits or _DEFAULT_SIZES[kind])
        if not size and _DEFAULT_SIZES[kind]:
            raise ValueError(f"scenario {name!r} measures nothing")
        return cls(kind, size, int(before or 0))

    @property
    def depth(self) -> int:
        return self.size if self.kind == "decode" else self.before

    @property
    def is_duration(self) -> bool:
        return self.kind in ("start", "reply", *_LOADS)

    def speed(self, value: float) -> float:
        return 1 / value if self.is_duration else value

    @property
    def title(self) -> str:
        depth = f" at depth {self.depth}" if self.depth else ""
        return {
            "prefill": f"Prefill of {self.size} tokens{depth}",
            "decode": f"Decode{depth}",
            "parallel": f"Decode of {self.size} sequences at once, total",
            "start": f"Start to first token, prompt of {self.size}",
            "reply": f"Start to the end of a reply, {self.size} tokens in and out",
            "load": "Whole load, file cached",
            "cold": "Whole load, file not cached",
        }[self.kind]


def launches(scenarios: list[Scenario]) -> list[tuple[Scenario, ...]]:
    """A decode shares the launch of a prefill at its depth just before it."""
    groups: list[tuple[Scenario, ...]] = []
    for scenario in scenarios:
        last = groups[-1][-1] if groups else scenario
        if (last.kind, scenario.kind) == ("prefill", "decode") and scenario.depth == last.depth:
            groups[-1] += (scenario,)
        else:
            groups.append((scenario,))
    return groups
