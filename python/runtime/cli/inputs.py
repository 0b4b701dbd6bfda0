"""Text from a file or a pipe, which may be far too long or have no end."""

from pathlib import Path
from typing import BinaryIO

from runtime.files import decode_text

_MOST_MIB = 16


def read_stream(stream: BinaryIO, name: str) -> str:
    data = stream.read((_MOST_MIB << 20) + 1)
    if len(data) > _MOST_MIB << 20:
        raise ValueError(f"{name} is past the limit of {_MOST_MIB} MiB")
    return decode_text(data, name)


def read_input(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
