"""From logits to tokens."""

from runtime.engine.sampling.settings import Sampling, model_defaults, overlay

__all__ = ["Sampling", "model_defaults", "overlay"]
