"""Users' text files as people save them, and where we keep ours."""

import codecs
import os
from pathlib import Path

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: str) -> str:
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


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def cache_dir() -> Path:
    if chosen := os.environ.get("RUNTIME_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybrid-runtime"
