"""Users' text files as people save them, and where we keep ours."""

import codecs
import os
from pathlib import Path
from typing import BinaryIO

_MOST_INPUT_MIB = 16
_MOST_TEXT_MIB = 256  # several times the largest tokenizer.json

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes | bytearray, name: str) -> str:
    """Text without a byte-order mark and with plain newlines. `name` is for the error."""
    encoding = next((label for mark, label in _MARKS if data.startswith(mark)), "utf-8-sig")
    advice = "save it as UTF-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        kind = encoding.removesuffix("-sig").upper()
        raise ValueError(f"{name} is not {kind} text (byte {error.start}); {advice}") from None
    if "\0" in text:
        raise ValueError(f"{name} is binary, or UTF-16 without a byte-order mark; {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_stream(stream: BinaryIO, name: str, most_mib: int = _MOST_INPUT_MIB) -> str:
    """It may have no end, or be a model that was named by mistake."""
    data = bytearray()
    while piece := stream.read(1 << 20):  # a read allocates all that it asks for
        data += piece
        if len(data) > most_mib << 20:
            raise ValueError(f"{name} is past the limit of {most_mib} MiB")
    return decode_text(data, name)


def read_text(path: Path, most_mib: int = _MOST_TEXT_MIB) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), most_mib)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def read_input(path: Path) -> str:
    """What a user wrote, such as a prompt or a template, as opposed to a model's own files."""
    return read_text(path, _MOST_INPUT_MIB)


def cache_dir() -> Path:
    if chosen := os.environ.get("RUNTIME_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybrid-runtime"
