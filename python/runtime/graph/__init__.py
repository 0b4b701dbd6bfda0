"""What a model computes, and what one step feeds it, independent of any device."""

from runtime.graph.batch import Batch
from runtime.graph.graph import Graph
from runtime.graph.weight import Weight

__all__ = ["Batch", "Graph", "Weight"]
