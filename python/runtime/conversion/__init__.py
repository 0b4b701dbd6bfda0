"""Quantizing models and writing their files."""

from runtime.conversion.quantize import quantized
from runtime.conversion.save import save_gguf

__all__ = ["quantized", "save_gguf"]
