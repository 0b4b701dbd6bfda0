"""From any checkpoint to a GGUF file."""

import os
from pathlib import Path

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.fingerprint import model_files
from runtime.checkpoint.hub.repository import hub_cache
from runtime.conversion.gguf_writer import write_gguf
from runtime.errors import ModelError
from runtime.partial import partial_file, partial_path
from runtime.progress import Progress


def save_gguf(checkpoint: Checkpoint, output: Path, progress: Progress | None = None) -> None:
    """Replaces only a GGUF that is not the source, and only once the new file is whole."""
    with blaming(output):
        expect_outside_hub_cache(output)
        _expect_replaceable(output, checkpoint.path)
        # What a killed conversion left is overwritten, and it may have written nothing.
        if os.path.lexists(remains := partial_path(output)):
            with blaming(remains):
                if remains.is_symlink() or remains.stat().st_nlink > 1:
                    raise ModelError("the unfinished output needs this name, but it is a link")
                if remains.stat().st_size:
                    _expect_replaceable(remains, checkpoint.path)
        with partial_file(output) as partial:
            write_gguf(checkpoint, partial, progress)


def expect_outside_hub_cache(output: Path) -> None:
    """Other tools trust that a file there is the one that was published."""
    if Path(os.path.realpath(output.parent)).is_relative_to(os.path.realpath(hub_cache())):
        raise ModelError("the output would be inside the Hugging Face cache")


def _expect_replaceable(path: Path, source: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise ModelError("the output must be a regular file")
    if any(file.samefile(path) for file in model_files(source)):
        raise ModelError("the output would overwrite the source")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError("the file exists and is not a GGUF, so it is not replaced")
