"""From a sharded graph to a spec."""

from runtime.backends.cpu.lowering.lowering import lower

__all__ = ["lower"]
