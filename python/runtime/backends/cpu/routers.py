"""Files keep routers in float32, but most were trained in BF16, and half of their bytes are 0."""

from concurrent.futures import ThreadPoolExecutor

from runtime import _native
from runtime.backends.common.slices import Slice
from runtime.graph import Graph, ops

_THREADS = 8  # enough that hundreds of megabytes add little to a load


def halve_routers(graph: Graph, matrices: dict[Slice, _native.Matrix]) -> None:
    """Once they are loaded. Steps then read only the other half, which changes no bit."""
    logits = (op.logits for op in graph.ops if isinstance(op, ops.Route))
    weights = {op.weight for op in logits if isinstance(op, ops.Linear)}
    routers = (matrix for part, matrix in matrices.items() if part.weight in weights)
    with ThreadPoolExecutor(_THREADS, "runtime-routers") as threads:
        list(threads.map(_native.Matrix.halve, routers))
