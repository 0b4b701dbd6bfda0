"""Users' text files as people save them, and where we keep ours."""

import json
import os
from pathlib import Path
from typing import BinaryIO

_MAX_INPUT_MIB = 16
_MAX_TEXT_MIB = 256  # several times the largest tokenizer.json
_ADVICE = "save it as UTF-8"


def decode_text(data: bytes | bytearray, name: str) -> str:
    """Text without a byte-order mark and with plain newlines. `name` is for the error."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        kind = error.encoding.upper()
        raise ValueError(f"{name} is not {kind} text (byte {error.start}); {_ADVICE}") from None
    if "\0" in text:
        raise ValueError(f"{name} is binary, not text; {_ADVICE}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_stream(stream: BinaryIO, name: str, max_mib: int = _MAX_INPUT_MIB) -> str:
    """It may have no end, or be a model that was named by mistake."""
    data = bytearray()
    while piece := stream.read(1 << 20):  # a read allocates all that it asks for
        data += piece
        if len(data) > max_mib << 20:
            raise ValueError(f"{name} is past the limit of {max_mib} MiB")
    return decode_text(data, name)


def read_text(path: Path, max_mib: int = _MAX_TEXT_MIB) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), max_mib)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def read_input(path: Path) -> str:
    """What a user wrote, such as a prompt or a template, as opposed to a model's own files."""
    return read_text(path, _MAX_INPUT_MIB)


def cache_dir() -> Path:
    if chosen := os.environ.get("RUNTIME_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybrid-runtime"
