"""From any checkpoint to a GGUF file."""

from pathlib import Path

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.gguf.reader import shard_names
from runtime.checkpoint.hf.safetensors import weight_files
from runtime.conversion.gguf_writer import write_gguf
from runtime.errors import ModelError
from runtime.partial import partial_file
from runtime.progress import Progress


def save_gguf(checkpoint: Checkpoint, output: Path, progress: Progress | None = None) -> None:
    """Whatever was at `output` stays there until the new file is whole."""
    with blaming(output):
        if output.exists():
            if not output.is_file():
                raise ModelError("the output must be a regular file")
            if any(s.exists() and s.samefile(output) for s in _sources(checkpoint.path)):
                raise ModelError("the output would overwrite the source")
        with partial_file(output) as partial:
            write_gguf(checkpoint, partial, progress)


def _sources(path: Path) -> list[Path]:
    if path.is_dir():
        return [*weight_files(path), *path.glob("*.json")]
    return [path.with_name(name) for name in shard_names(path.name)]
