"""The tensors and settings of a model, or of one layer, as the wiring asks for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import split
from runtime.errors import ModelError
from runtime.graph import Weight
from runtime.graph.ops import Linear, Op, RmsNorm


@dataclass(frozen=True)
class Scope:
    """Names omit `blk.N.` and `.weight`. Whatever is handed out is noted in `used`."""

    settings: Settings
    tensors: Mapping[str, Weight]
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.tensors

    def layers(self) -> Iterator[Scope]:
        for index in range(self.settings.integer("block_count", least=1)):
            yield Scope(self.settings.at_layer(index), self.tensors, f"blk.{index}.", self.used)

    @property
    def is_last_layer(self) -> bool:
        return self.settings.layer == self.settings.integer("block_count") - 1

    def weight(self, name: str) -> Weight:
        if weight := self._take(f"{name}.weight"):
            return weight
        raise ModelError(f"tensor {self.prefix}{name}.weight is missing")

    def bias(self, name: str) -> Weight | None:
        return self._take(f"{name}.bias")

    def linear(self, name: str, x: Op) -> Op:
        return Linear(x, self.weight(name), self.bias(name))

    def two_linears(self, name: str, x: Op, first_width: int) -> tuple[Op, Op]:
        """One stored projection whose first `first_width` outputs are used apart from the rest."""
        weight, bias = self.weight(name), self.bias(name)
        sizes = {f"{weight.name}:0": first_width, f"{weight.name}:1": weight.rows - first_width}
        biases = split(bias, sizes) if bias else {}
        first, rest = (Linear(x, w, biases.get(part)) for part, w in split(weight, sizes).items())
        return first, rest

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
