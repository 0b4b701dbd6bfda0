"""From a path to a checkpoint."""

from pathlib import Path

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.gguf_reader import read_gguf
from runtime.checkpoint.layout import normalized


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the headers of a GGUF (any shard) or of a safetensors folder."""
    with blaming(path):
        return normalized(read_gguf(path))
