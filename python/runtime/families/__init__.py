"""Model families, each wired from shared blocks into a graph."""

from runtime.families.chat_templates import built_in_template
from runtime.families.families import FAMILIES, LACKING, build_graph

__all__ = ["FAMILIES", "LACKING", "build_graph", "built_in_template"]
