"""Typed access to a model's hyperparameters, which come from a file and may be anything."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from runtime.errors import ModelError


@dataclass(frozen=True)
class Settings:
    """A key that is absent or null gives the default, or an error if there is none."""

    values: Mapping[str, Any]
    prefix: str = ""
    layer: int | None = None  # picks from per-layer arrays
    asked: set[str] = field(default_factory=set, compare=False)  # the keys read so far

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def at_layer(self, layer: int) -> Settings:
        return replace(self, layer=layer)

    def integer(self, key: str, default: int | None = None, *, least: int = 0) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value < 2**31:
            raise self._wrong(key, value, f"a whole number from {least} to {2**31 - 1}")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = -math.inf) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not (abs(value) < 1e38 and value > above):
            bound = f" above {above:g}" if math.isfinite(above) else ""
            raise self._wrong(key, value, f"a finite number{bound}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, value, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, value, "a string")
        return value

    def each_layer(self, key: str, length: int) -> list[Settings]:
        """The settings of each layer, once the key is known to hold a list that long."""
        value = self.values.get(self.prefix + key)
        if not isinstance(value, list) or len(value) < length:
            raise self._wrong(key, value, f"a list of {length}")
        return [self.at_layer(layer) for layer in range(length)]

    def integers(self, key: str, length: int | None = None) -> list[int]:
        """A list that is not one of layers, of numbers that may take 63 bits."""
        self.asked.add(key)
        value = self.values.get(self.prefix + key)
        fits = isinstance(value, list) and length in (None, len(value))
        if not (fits and all(type(item) is int and 0 <= item < 2**63 for item in value or ())):
            raise self._wrong(key, value, f"a list of {length or 'some'} whole numbers")
        return list(value or ())

    def section(self, key: str) -> Settings:
        """A nested object; empty if absent."""
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, value, "an object")
        return Settings(value)

    def expect(self, key: str, *supported: Any) -> None:
        """For a setting of which only these values are implemented. It may be absent."""
        if self._get(key, supported[0]) not in supported:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> ModelError:
        value = reprlib.repr(self.values[self.prefix + key])
        return ModelError(
            f"the setting {self.prefix}{key} = {value} is not supported,"
            " and ignoring it could give wrong results"
        )

    def _get(self, key: str, default: Any) -> Any:
        self.asked.add(key)
        value = self.values[self.prefix + key] if key in self else default
        if value is None:
            raise ModelError(f"the setting {self.prefix}{key} is missing")
        if isinstance(value, list) and self.layer is not None and self.layer < len(value):
            return value[self.layer]
        return value

    def _wrong(self, key: str, value: Any, expected: str) -> ModelError:
        return ModelError(
            f"the setting {self.prefix}{key} is {reprlib.repr(value)}, not {expected}"
        )
