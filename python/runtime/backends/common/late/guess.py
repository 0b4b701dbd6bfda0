"""Guesses a layer's experts by running its router on the input of the layer before."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from runtime.backends.common.late.slots import Numbers
from runtime.graph import Weight, ops
from runtime.graph.weight import Floats

MIN_EXPERT_BYTES = 2 << 20  # a smaller one is read in about the time that a guess takes
_LEAST_GAIN = 1e-6  # a channel that its norm scales by less has lost its value


class EarlyRouter:
    """The residual stream changes little from one layer to the next."""

    def __init__(self, earlier: ops.Op, route: ops.Route, logits: ops.Linear) -> None:
        self._route, self.count = route, logits.width
        self._matrix = logits.weight.floats()
        if isinstance(earlier, ops.RmsNorm) and isinstance(logits.x, ops.RmsNorm):
            old, new = (np.resize(norm.weight.floats(), norm.width) for norm in (earlier, logits.x))
            gains = np.divide(new, old, out=np.zeros_like(new), where=abs(old) >= _LEAST_GAIN)
            self._matrix = self._matrix * gains
        self._logit_bias = logits.bias.floats() if logits.bias else 0
        self._bias = route.bias.floats() if route.bias else 0

    def picks(self, rows: Floats) -> Numbers:
        """Every row's best expert, then their second best, and so on, each once."""
        route = self._route
        # Not a matrix product, which would wake the threads of numpy's BLAS.
        ranks = np.einsum("ec,rc->re", self._matrix, rows) + self._logit_bias
        if route.bias or route.groups > 1:
            with np.errstate(all="ignore"):
                ranks = self._scores(ranks) + self._bias
        if route.groups_used < route.groups:
            groups = ranks.reshape(len(rows), route.groups, -1)
            best = np.sort(groups)[..., -route.group_rank :].sum(axis=-1)
            groups[(-best).argsort().argsort() >= route.groups_used] = -np.inf
        order = (-ranks).argsort()[:, : route.top_k].T.ravel().tolist()
        return np.fromiter(dict.fromkeys(order), np.intp)

    def _scores(self, logits: Floats) -> Floats:
        scores: Floats
        if self._route.scoring == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        elif self._route.scoring == "sigmoid":
            scores = 1 / (1 + np.exp(-logits))
        else:
            scores = np.sqrt(np.logaddexp(0, logits))
        return scores


def early_routers(graph: Iterable[ops.Op]) -> dict[Weight, EarlyRouter]:
    """The next layer's router, by a layer's down projections."""
    layers = (op for op in graph if isinstance(op, ops.Experts))
    return {
        op.down: EarlyRouter(op.x, route, route.logits)
        for op, following in pairwise(layers)
        if isinstance((route := following.route).logits, ops.Linear)
        and route.logits.x.width == op.width
        and not route.picks
        and sum(w.nbytes for w in following.stacks) >= MIN_EXPERT_BYTES * route.logits.width
    }
