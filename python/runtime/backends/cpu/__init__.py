"""Runs a graph as a native program on the CPU."""

from runtime.backends.cpu.backend import CpuBackend
from runtime.backends.cpu.hardware import isa_name

__all__ = ["CpuBackend", "isa_name"]
