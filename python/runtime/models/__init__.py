"""Model families, each wired from shared blocks into a graph."""

from runtime.models.families import build_graph

__all__ = ["build_graph"]
