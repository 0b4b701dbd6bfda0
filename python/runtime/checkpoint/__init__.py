"""Reading model files."""

from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.opening import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
