"""Model families, each wired from shared blocks into a graph."""

from runtime.families.families import FAMILIES, build_graph

__all__ = ["FAMILIES", "build_graph"]
