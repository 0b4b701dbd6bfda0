"""What a request may bring besides tokens, and the scope that keeps its cache apart."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.engine.request import ContextError
from runtime.graph.batch import NO_ADAPTER
from runtime.graph.weight import Floats

# Far beyond any model's, yet too small to overflow into pages that other requests will reuse.
_MAX_VALUE = 1e6


@dataclass(frozen=True)
class Inputs:
    embedding_width: int = 0
    adapters: Mapping[str, str] = field(default_factory=dict)  # names and digests, in their order

    def copy_of(self, embeddings: NDArray[Any], context: int) -> Floats:
        """Checked, and safe from its owner's later changes."""
        if not self.embedding_width:
            raise ValueError("this model reads its tokens' ids, so it takes no embeddings")
        if embeddings.shape[1:] != (self.embedding_width,):
            expected = f"(tokens, {self.embedding_width})"
            raise ValueError(f"embeddings must have the shape {expected}, not {embeddings.shape}")
        if (length := len(embeddings)) > context:
            raise ContextError(f"the prompt has {length} tokens, but the context holds {context}")
        with np.errstate(over="ignore"):
            values = np.array(embeddings, np.float32, order="C")
        if not (np.abs(values) <= _MAX_VALUE).all():
            raise ValueError(f"embeddings must be numbers of size {_MAX_VALUE:g} or less")
        return values

    def request_fields(self, adapter: str | bool, embeddings: Floats | None) -> dict[str, Any]:
        """`adapter` is a name, True for the first if there is one, or False for none."""
        index, scope = self._index(adapter), ""
        if index != NO_ADAPTER:
            scope += f"adapter {list(self.adapters.values())[index]}"
        if embeddings is not None:
            scope += f" embeddings {hashlib.sha256(embeddings.data).hexdigest()}"
        return {"adapter": index, "embeddings": embeddings, "scope": scope}

    def _index(self, adapter: object) -> int:
        if isinstance(adapter, bool):
            return 0 if adapter and self.adapters else NO_ADAPTER
        if isinstance(adapter, str) and adapter in self.adapters:
            return list(self.adapters).index(adapter)
        choices = ", ".join(["True", "False", *map(repr, self.adapters)])
        raise ValueError(f"adapter must be one of {choices}, not {adapter!r:.80}")
