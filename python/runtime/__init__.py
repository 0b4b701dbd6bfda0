"""Fast inference for large mixture-of-experts models on CPU servers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.engine import Sampling
    from runtime.errors import ModelError
    from runtime.llm import LLM
    from runtime.text import Tokenizer

__all__ = ["LLM", "ModelError", "Sampling", "Tokenizer"]

# Imported on first use, so that each command loads only what it needs.
_HOMES = {"LLM": "llm", "ModelError": "errors", "Sampling": "engine", "Tokenizer": "text"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
