"""A short name for the content of a model's files, in a time that does not grow with them."""

import os
from collections.abc import Sequence
from pathlib import Path

import xxhash

from runtime.checkpoint.checkpoint import blaming
from runtime.checkpoint.gguf.reader import shard_names

_MAX_READ_WHOLE = 256 << 20  # bytes, in all the files
_PIECE = 1 << 20
_SAMPLES = 256
_SAMPLE = 4096


def model_files(path: Path) -> list[Path]:
    """Of a GGUF (any shard) or of a folder."""
    if path.is_dir():
        files = [*path.glob("*.json"), *path.rglob("*.safetensors")]
    else:
        files = [path.with_name(name) for name in shard_names(path.name)]
    return sorted(filter(Path.is_file, files))


def fingerprint(files: Sequence[Path]) -> str:
    """Names do not count. Files too large to read are known by samples, sizes and dates.

    Samples alone would miss an edit to a few weights.
    """
    total = sum(path.stat().st_size for path in files)
    digest = xxhash.xxh3_128()
    for path in files:
        with blaming(path), path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            digest.update(status.st_size.to_bytes(8))
            if total <= _MAX_READ_WHOLE:
                while piece := file.read(_PIECE):
                    digest.update(piece)
                continue
            digest.update(status.st_mtime_ns.to_bytes(16, signed=True))
            for offset in range(0, status.st_size, total // _SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE, offset))
    return digest.hexdigest()
