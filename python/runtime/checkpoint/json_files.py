"""The JSON in a model's files, measured before it is parsed."""

import json
import re
from pathlib import Path
from typing import Any

from runtime.checkpoint.checkpoint import blaming
from runtime.checkpoint.stored import WeightFile
from runtime.errors import ModelError
from runtime.files import decode_text

MAX_JSON_BYTES = 100_000_000  # safetensors' own limit on a header
# Parsed, a value of two bytes takes up to a hundred. The largest tokenizers have 2 million.
MAX_JSON_VALUES = 1 << 22

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path):
        file = WeightFile(path)
        return parse_object(file, 0, file.size)


def parse_object(file: WeightFile, offset: int, length: int) -> dict[str, Any]:
    if length > MAX_JSON_BYTES:
        raise ModelError(f"{length:,} bytes of JSON are past the limit of {MAX_JSON_BYTES:,}")
    file.expect_size(offset + length)
    data = file.read(offset, length).tobytes()
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise ModelError(f"the JSON is past the limit of {MAX_JSON_VALUES:,} values")
    try:
        content = json.loads(text := decode_text(data, "it"))
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ModelError("invalid JSON: an escape spells half of a surrogate pair") from None
    except json.JSONDecodeError as error:
        # A no-break space or a curly quote is hard to see, so the character is spelled out.
        found = ascii(error.doc[error.pos]) if error.pos < len(error.doc) else "the end"
        raise ModelError(f"invalid JSON: {error}, at {found}") from None
    except RecursionError:
        raise ModelError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise ModelError(f"invalid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError("invalid JSON: an object was expected")
    return content
