"""The server's API keys, from wherever llama-server takes them. No message quotes a key."""

import csv
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Iterator
from pathlib import Path

from runtime.files import read_input

_KEY = re.compile(r"[!-~]+")
_RULE = "one or more ASCII characters, with no spaces"


def key_list(text: str) -> list[str]:
    """An empty key is most likely an unset shell variable, and must not open the server."""
    fields = (field.strip() for row in csv.reader(text.splitlines()) for field in row)
    keys = [field for field in fields if field]
    if not keys or not all(map(_KEY.fullmatch, keys)):
        raise ArgumentTypeError(f"needs keys of {_RULE}")
    return keys


def read_keys(given: list[str], files: list[Path]) -> tuple[str, ...]:
    """Those of the flags, and of the environment besides."""
    if (named := os.environ.get("LLAMA_ARG_API_KEY_FILE")) is not None:
        if not named:
            raise ValueError("LLAMA_ARG_API_KEY_FILE is set, but names no file")
        files = [*files, Path(named)]
    keys = [*given, *(key for path in files for key in _file_keys(path))]
    if (listed := os.environ.get("LLAMA_API_KEY")) is not None:
        try:
            keys += key_list(listed)
        except ArgumentTypeError as error:
            raise ValueError(f"LLAMA_API_KEY {error}") from None
    return tuple(keys)


def _file_keys(path: Path) -> Iterator[str]:
    lines = enumerate(map(str.strip, read_input(path).split("\n")), 1)
    listed = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not listed:
        raise ValueError(f"{path} holds no key")
    for number, line in listed:
        if not _KEY.fullmatch(line):
            raise ValueError(f"{path}, line {number}: a key is {_RULE}")
        yield line
