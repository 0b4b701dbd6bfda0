"""The tensors and settings of a model, or of one layer, as the wiring asks for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import constant, split
from runtime.errors import ModelError
from runtime.graph import Weight
from runtime.graph.ops import Embed, LayerNorm, Linear, Op, RmsNorm
from runtime.graph.passes.lora import LowRank, Updates


@dataclass(frozen=True)
class ModelReader:
    """Names omit `blk.N.` and `.weight`. Whatever is handed out is noted in `used`.

    What adapters add to the weights of `embed`, `linear` and `linears` is noted in `updates`.
    """

    settings: Settings
    tensors: Mapping[str, Weight]
    prefix: str = ""
    used: set[str] = field(default_factory=set)
    updates: Updates = field(default_factory=Updates)

    def __contains__(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.tensors

    def layers(self) -> Iterator[ModelReader]:
        for index in range(self.settings.integer("block_count", least=1)):
            yield replace(self, settings=self.settings.at_layer(index), prefix=f"blk.{index}.")

    @property
    def is_last_layer(self) -> bool:
        return self.settings.layer == self.settings.integer("block_count") - 1

    @property
    def is_head(self) -> bool:
        """Whether an MTP head is being wired, as a model of one layer."""
        return False

    @property
    def norm_eps(self) -> float:
        return self.settings.number("attention.layer_norm_rms_epsilon", above=0)

    def weight(self, name: str, suffix: str = ".weight") -> Weight:
        if weight := self.optional(name + suffix):
            return weight
        raise ModelError(f"tensor {self.prefix}{name}{suffix} is missing")

    def bias(self, name: str) -> Weight | None:
        return self.optional(f"{name}.bias")

    def embed(self, name: str) -> Embed:
        table = self.weight(name)
        if update := self._update(name):
            self.updates.tables[table] = update
        return Embed(table)

    def linear(self, name: str, x: Op, weight: Weight | None = None) -> Op:
        """`weight` stands in for the stored one, as a tied table does."""
        weight = weight or self.weight(name)
        if update := self._update(name):
            self.updates.linears[weight] = update
        return Linear(x, weight, self.bias(name))

    def linears(self, name: str, x: Op, *widths: int, groups: int = 1) -> list[Op]:
        """One stored projection as several: of these widths and the rest, in each of `groups`."""
        weight, bias = self.weight(name), self.bias(name)
        every_width = (*widths, weight.rows // groups - sum(widths))
        sizes = {f"{weight.name}:{part}": width for part, width in enumerate(every_width)}
        biases = split(bias, sizes, groups) if bias else {}
        parts = split(weight, sizes, groups)
        if whole := self._update(name):
            for part, up in split(whole.up, sizes, groups).items():
                self.updates.linears[parts[part]] = LowRank(whole.down, up)
        return [Linear(x, w, biases.get(part)) for part, w in parts.items()]

    def norm(self, name: str, x: Op, eps: float | None = None, heads: int = 1) -> Op:
        weight = self.weight(name)
        if weight.shape != (x.width / heads,):
            expected = (x.width // heads,)
            raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {expected}")
        return RmsNorm(x, weight, eps or self.norm_eps)

    def bare_norm(self, x: Op, heads: int = 1) -> Op:
        """One that has no weight."""
        return RmsNorm(x, constant(1.0, x.width // heads), self.norm_eps)

    def layer_norm(self, name: str, x: Op, eps: float) -> Op:
        return LayerNorm(x, self.weight(name), self.weight(name, ".bias"), eps)

    def skip(self, prefix: str) -> None:
        """For tensors that some files hold, and that the model does not use."""
        self.used.update(name for name in self.tensors if name.startswith(self.prefix + prefix))

    def _update(self, name: str) -> LowRank | None:
        down, up = self.optional(f"{name}.lora_down"), self.optional(f"{name}.lora_up")
        return LowRank(down, up) if down and up else None

    def optional(self, name: str) -> Weight | None:
        """By its name with its suffix."""
        self.used.add(self.prefix + name)
        return self.tensors.get(self.prefix + name)
