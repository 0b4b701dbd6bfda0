"""The tensors of a safetensors folder, under the names they are stored with."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runtime.checkpoint.checkpoint import blaming
from runtime.checkpoint.json_files import parse_object, read_json
from runtime.checkpoint.stored import WeightFile
from runtime.errors import ModelError
from runtime.graph.weight import FLOAT_TYPES, Weight

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_MISTRAL_FILES = ("consolidated.safetensors", "consolidated.safetensors.index.json")


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights; some may be missing."""
    present = (
        name for name in (SINGLE_FILE, INDEX_FILE, *_MISTRAL_FILES) if (folder / name).exists()
    )
    if not (first := next(present, SINGLE_FILE)).endswith(".json"):
        return [folder / first]
    places = read_json(folder / first).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(n, str) and n.isprintable() and "/" not in n for n in names):
        raise ModelError(f"{first} does not map tensors to files of this folder")
    return [folder / name for name in sorted(set(names))]


def read_safetensors(
    folder: Path,
    is_wanted: Callable[[str], bool],
    types: Sequence[str] = FLOAT_TYPES,
    file: str = "",
) -> dict[str, Weight]:
    """From the one `file`, or else from those of a model."""
    paths = [folder / file] if file else weight_files(folder)
    if missing := [path.name for path in paths if not path.exists()]:
        pickled = any(folder.glob("*_model*.bin"))
        reason = "; pickled .bin weights are never read, as they can run code" if pickled else ""
        raise ModelError(f"{missing[0]} is missing{reason}")
    tensors: dict[str, Weight] = {}
    for path in paths:
        with blaming(path):
            found = _read_file(WeightFile(path), is_wanted, types)
            if repeated := tensors.keys() & found.keys():
                raise ModelError(f"tensor {min(repeated)} is in another shard too")
        tensors |= found
    return tensors


def _are_sizes(*values: Any) -> bool:
    return len(values) <= 8 and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _read_file(
    file: WeightFile, is_wanted: Callable[[str], bool], types: Sequence[str]
) -> dict[str, Weight]:
    file.expect_size(8)
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    tensors, spans, data_start = {}, [], 8 + length
    for name, entry in parse_object(file, 8, length).items():
        if name == "__metadata__" or not is_wanted(name):
            continue
        match entry:
            case {"dtype": kind} if kind not in types:
                raise ModelError(f"tensor {name} has the unsupported type {kind}")
            case {"dtype": kind, "shape": [*shape], "data_offsets": [start, stop]} if _are_sizes(
                *shape, start, stop
            ):
                tensors[name] = file.weight(name, tuple(shape) or (1,), kind, data_start + start)
            case _:
                raise ModelError(f"the header is damaged at tensor {name}")
        if tensors[name].nbytes != stop - start:
            raise ModelError(f"tensor {name} has {stop - start} bytes, which is not shape {shape}")
        spans.append((start, stop, name))
    end = 0
    for start, stop, name in sorted(spans):
        if start < end:
            raise ModelError(f"the header is damaged: tensor {name} overlaps another")
        end = stop
    file.expect_size(data_start + end)
    return tensors
