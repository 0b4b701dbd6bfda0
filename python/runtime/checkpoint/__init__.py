"""Finding, reading and writing model files."""

from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.conversion import save_gguf
from runtime.checkpoint.locate import locate_model
from runtime.checkpoint.opening import open_checkpoint
from runtime.checkpoint.quantize import quantized

__all__ = ["Checkpoint", "locate_model", "open_checkpoint", "quantized", "save_gguf"]
