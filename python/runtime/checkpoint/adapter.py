"""A LoRA adapter, in the names and row order of its model."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runtime.graph import Weight


class Factors(NamedTuple):
    """A weight's change is `scale * up · down`."""

    down: Weight  # [rank, in]; for the embedding, [vocabulary, rank]
    up: Weight  # [out, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    path: Path
    factors: dict[str, Factors]  # by the model's own tensor name, less `.weight`

    @property
    def name(self) -> str:
        """Its folder's or its file's, without following links."""
        return Path(os.path.normpath(self.path.absolute())).name.removesuffix(".gguf")

    def digest(self) -> str:
        """Of all that it adds, whatever its file is called."""
        digest = hashlib.sha256()
        for name, (down, up, scale) in sorted(self.factors.items()):
            digest.update(repr((name, scale, down.shape, down.type, up.type)).encode())
            for weight in (down, up):
                digest.update(weight.read(0, weight.rows).data)
        return digest.hexdigest()
