"""Reading model files."""

from runtime.checkpoint.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
