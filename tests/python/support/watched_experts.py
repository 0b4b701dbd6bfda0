"""A small model whose reads of experts can be seen, delayed and made to fail."""

from dataclasses import replace

import numpy as np

from runtime.errors import ModelError
from runtime.graph import ops
from runtime.graph.reference import Reference
from support.backend_runs import opened
from support.random_graphs import Blocks, ending_in

COUNT, USED, WIDTH, LAYERS = 24, 2, 64, 4


class Watched:
    """A graph that notes which experts are read, by their down projections."""

    def __init__(self, types=("Q8_0",) * LAYERS, inner=96, last_rows_only=False):
        self.read, self.unreadable, self.before_read = [], set(), lambda: None
        x = Blocks().embed(WIDTH, WIDTH)
        makers = {name: Blocks(name) for name in types}
        for layer, blocks in enumerate(map(makers.get, types)):
            if last_rows_only and layer == LAYERS - 1:
                x = ops.OutputRows(x)
            experts = blocks.experts(blocks.norm(x), inner, COUNT, USED)
            x = x + replace(experts, down=self._watched(experts.down, layer))
        self.graph = ending_in(x)

    def _watched(self, weight, layer):
        def read(start, stop):
            self.before_read()
            experts = [(layer, e) for e in range(start // WIDTH, -(-stop // WIDTH))]
            if self.unreadable.intersection(experts):
                raise ModelError("Input/output error")
            self.read += experts * (start % WIDTH == 0)
            return weight.read(start, stop)

        return replace(weight, read=read)

    def late(self, device="cpu", **options):
        return opened(self.graph, device, experts_late=True, **options)

    def picked_by(self, tokens):
        """As (layer, expert)."""
        before = self.read.copy()
        values, self.read = list(Reference(tokens).values(self.graph)), before
        routes = (np.vstack(rows) for op, rows in values if isinstance(op, ops.Route))
        picks = (shares.any(axis=0).nonzero()[0].tolist() for shares in routes)
        return {(layer, e) for layer, experts in enumerate(picks) for e in experts}
