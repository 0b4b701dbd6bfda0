"""Streams tensors into a safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path

from runtime.checkpoint.views import pieces
from runtime.graph.weight import Weight, block_size
from runtime.partial import expect_room
from runtime.progress import Progress


def write_safetensors(
    tensors: Mapping[str, Weight], path: Path, progress: Progress | None = None
) -> None:
    # The format allows no padding; with the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -block_size(item[1].type)[1])
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    total = done = 0
    for name, weight in ordered:
        offsets = [total, total := total + weight.nbytes]
        entries[name] = {"dtype": weight.type, "shape": weight.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    expect_room(path.parent, total)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, weight in ordered:
            for piece in pieces(weight):
                done += file.write(piece.data)
                if progress:
                    progress("Converting", done, total)
