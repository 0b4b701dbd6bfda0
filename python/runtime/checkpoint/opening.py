"""From a path to a checkpoint."""

from dataclasses import replace
from pathlib import Path

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.gguf.reader import read_gguf
from runtime.checkpoint.hf.folder import read_folder
from runtime.checkpoint.layout import normalized


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the headers of a GGUF (any shard) or of a safetensors folder."""
    with blaming(path):
        if path.suffix == ".safetensors" and path.is_file():
            path = path.parent
        if not path.is_dir():
            return normalized(read_gguf(path))
        checkpoint = normalized(read_folder(path))
    # Imported late: it needs the text package, which opens checkpoints in its turn.
    from runtime.checkpoint.hf_vocabulary import read_vocabulary

    return replace(checkpoint, metadata={**checkpoint.metadata, **read_vocabulary(path)})
