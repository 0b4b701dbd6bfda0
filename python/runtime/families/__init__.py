"""Model families, each wired from shared blocks into a graph."""

from runtime.families.families import build_graph

__all__ = ["build_graph"]
