"""Small models whose reads can be seen, delayed and made to fail."""

from dataclasses import replace

import numpy as np

from runtime.errors import ModelError
from runtime.graph import ops
from runtime.graph.reference import Reference
from support.backend_runs import opened
from support.random_graphs import Blocks, ending_in, floats, graph_to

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


class Picking:
    """Of six tokens. Token n reads row n of a table, and picks expert n in every layer."""

    def __init__(self, broken_layer=0):
        self.mend()
        self.failures, blocks = 0, Blocks()
        picks = ops.Embed(floats(np.arange(6)[:, None]), main=False)
        table = self._failing(blocks.matrix(6, 32), 1, lambda: self.bad_rows)
        x = blocks.embed(32, 6) + ops.Lookup("table", 32, table)
        for layer in range(LAYERS):
            x += blocks.attention(blocks.norm(x), 4, 2)
            experts = blocks.experts(blocks.norm(x), 32, top_k=1, picks=picks)
            down = self._failing(experts.down, 32, lambda: self.bad_experts)
            x += replace(experts, down=down) if layer == broken_layer else experts
        self.logits = ops.Linear(ops.OutputRows(x), blocks.matrix(6, 32))
        self.graph = graph_to(self.logits, hidden=x)

    def mend(self):
        self.bad_rows, self.bad_experts = set(), set()

    def _failing(self, weight, height, bad):
        def read(start, stop):
            if bad() & set(range(start // height, -(-stop // height))):
                self.failures += 1
                raise ModelError("Input/output error")
            return weight.read(start, stop)

        return replace(weight, read=read)
