"""Model families, each wired from shared blocks into a graph."""

from runtime.families.families import FAMILIES, build_graph, built_in_template

__all__ = ["FAMILIES", "build_graph", "built_in_template"]
