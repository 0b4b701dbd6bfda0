"""Runs a graph as a native program on the CPU."""

from runtime.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
