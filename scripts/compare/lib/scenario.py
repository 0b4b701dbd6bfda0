"""What is measured, named `KIND` or `KIND:SIZE`."""

from dataclasses import dataclass

_DEFAULT_SIZES = {"prefill": 512, "decode": 0, "parallel": 8, "start": 1}


@dataclass(frozen=True)
class Scenario:
    kind: str
    size: int  # prompt tokens, tokens already in the context, or sequences

    @classmethod
    def parse(cls, name: str) -> "Scenario":
        kind, _, digits = name.partition(":")
        if kind not in _DEFAULT_SIZES or (digits and not digits.isdecimal()):
            raise ValueError(f"unknown scenario {name!r}")
        size = int(digits or _DEFAULT_SIZES[kind])
        if not size and _DEFAULT_SIZES[kind]:
            raise ValueError(f"scenario {name!r} measures nothing")
        return cls(kind, size)

    @property
    def is_duration(self) -> bool:
        return self.kind == "start"

    def speed(self, value: float) -> float:
        return 1 / value if self.is_duration else value

    @property
    def title(self) -> str:
        return {
            "prefill": f"Prefill of {self.size} tokens",
            "decode": f"Decode at depth {self.size}" if self.size else "Decode",
            "parallel": f"Decode of {self.size} sequences at once, total",
            "start": f"Start to first token, prompt of {self.size}",
        }[self.kind]


def launches(scenarios: list[Scenario]) -> list[tuple[Scenario, ...]]:
    """A decode at depth 0, or at the length of the prefill just before it, shares its launch."""
    groups: list[tuple[Scenario, ...]] = []
    for scenario in scenarios:
        last = groups[-1][-1] if groups else scenario
        if (last.kind, scenario.kind) == ("prefill", "decode") and scenario.size in (0, last.size):
            groups[-1] += (scenario,)
        else:
            groups.append((scenario,))
    return groups
