"""JSON as the server writes it."""

import json
from collections.abc import Iterator

_SLICE = 256


def to_json(value: object) -> str:
    """In ASCII, since some clients also end a line at U+2028 and its like."""
    return json.dumps(value, separators=(",", ":"))


def to_json_in_slices(value: object) -> str:
    """The same text. The encoder holds the GIL, so this gives other threads their turns."""
    return "".join(_slices(value, outermost=True))


def _slices(value: object, outermost: bool) -> Iterator[str]:
    """The outermost list holds the choices, and the lists within those an item for each token."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield ("," if index else "{") + to_json(key) + ":"
            yield from _slices(item, outermost)
        yield "}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), 1 if outermost else _SLICE):
            yield "," if start else "["
            if outermost:
                yield from _slices(value[start], outermost=False)
            else:
                yield to_json(value[start : start + _SLICE])[1:-1]
        yield "]"
    else:
        yield to_json(value)
