"""The stored tensors from which one quantized matrix is joined."""

from collections.abc import Sequence

from runtime.errors import ModelError
from runtime.graph import Weight

VALUES_PER_JOIN = 1 << 21  # keeps numpy's temporaries in the cache


def take(tensors: dict[str, Weight], name: str, types: Sequence[str], *shape: int | None) -> Weight:
    """Removes a tensor. If a shape is given it must have it; None matches any length."""
    if not (part := tensors.pop(name, None)):
        raise ModelError(f"tensor {name} is missing")
    if part.type not in types:
        raise ModelError(f"tensor {name} is of type {part.type}, expected {' or '.join(types)}")
    fits = all(wanted in (None, actual) for wanted, actual in zip(shape, part.shape, strict=False))
    if shape and not (fits and len(shape) == len(part.shape)):
        expected = str(shape).replace("None", "any")
        raise ModelError(f"tensor {name} has shape {part.shape}, expected {expected}")
    return part
