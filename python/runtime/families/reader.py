"""The tensors and settings of a model, or of one layer, as the wiring asks for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import split
from runtime.errors import ModelError
from runtime.graph import Weight
from runtime.graph.ops import Linear, LowRank, Op, RmsNorm


@dataclass(frozen=True)
class ModelReader:
    """Names omit `blk.N.` and `.weight`. Whatever is handed out is noted in `used`."""

    settings: Settings
    tensors: Mapping[str, Weight]
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.tensors

    def layers(self) -> Iterator[ModelReader]:
        for index in range(self.settings.integer("block_count", least=1)):
            yield ModelReader(
                self.settings.at_layer(index), self.tensors, f"blk.{index}.", self.used
            )

    @property
    def is_last_layer(self) -> bool:
        return self.settings.layer == self.settings.integer("block_count") - 1

    def weight(self, name: str, suffix: str = ".weight") -> Weight:
        if weight := self._take(name + suffix):
            return weight
        raise ModelError(f"tensor {self.prefix}{name}{suffix} is missing")

    def bias(self, name: str) -> Weight | None:
        return self._take(f"{name}.bias")

    def update(self, name: str) -> LowRank | None:
        """What adapters add to this weight."""
        down, up = self._take(f"{name}.lora_down"), self._take(f"{name}.lora_up")
        return LowRank(down, up) if down and up else None

    def linear(self, name: str, x: Op) -> Op:
        return Linear(x, self.weight(name), self.bias(name), self.update(name))

    def linears(self, name: str, x: Op, *widths: int, groups: int = 1) -> list[Op]:
        """One stored projection as several: of these widths and the rest, in each of `groups`."""
        weight, bias = self.weight(name), self.bias(name)
        every_width = (*widths, weight.rows // groups - sum(widths))
        sizes = {f"{weight.name}:{part}": width for part, width in enumerate(every_width)}
        biases = split(bias, sizes, groups) if bias else {}
        updates = {}
        if whole := self.update(name):
            ups = split(whole.up, sizes, groups)
            updates = {part: LowRank(whole.down, up) for part, up in ups.items()}
        parts = split(weight, sizes, groups).items()
        return [Linear(x, w, biases.get(part), updates.get(part)) for part, w in parts]

    def norm(self, name: str, x: Op, eps: float | None = None, heads: int = 1) -> Op:
        weight = self.weight(name)
        if weight.shape != (x.width / heads,):
            expected = (x.width // heads,)
            raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {expected}")
        eps = eps or self.settings.number("attention.layer_norm_rms_epsilon", above=0)
        return RmsNorm(x, weight, eps)

    def _take(self, name: str) -> Weight | None:
        self.used.add(self.prefix + name)
        return self.tensors.get(self.prefix + name)
