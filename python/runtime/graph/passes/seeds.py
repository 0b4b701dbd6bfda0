"""Hands out the hidden states that an MTP head drafts from."""

from collections.abc import Callable
from typing import NamedTuple

from runtime.graph.graph import Graph
from runtime.graph.ops import Attend, Op, OutputRows
from runtime.graph.passes.rows import op_lookbacks

SEED = "seed"  # an output of a model and of its head, and the head's input
CONFIDENCE = "confidence"  # the logit of the chance that a guess is right


class HeadGraphs(NamedTuple):
    """The head's row at a position takes the token there, and the seed of the position before."""

    model: Graph
    head: Graph

    @property
    def lookbacks(self) -> dict[str, int]:
        """Of the model's outputs that the head takes: few rows, if it sees through a window."""
        found = op_lookbacks(self.head.with_lookbacks(dict.fromkeys(self.head.outputs, 0)))
        return {name: found[op] + 1 for name, op in self.head.inputs.items()}


class BlockGraphs(NamedTuple):
    """The head caches each position's own seed. A step guesses what follows each row of a block.

    `markov` gives what a token adds to the outputs of the row that guesses the next.
    """

    model: Graph
    head: Graph
    markov: Graph
    filler: int  # the token of a block's later rows

    @property
    def block(self) -> int:
        return self._attention.block

    @property
    def lookbacks(self) -> dict[str, int]:
        return {SEED: self._attention.cache.window}

    @property
    def _attention(self) -> Attend:
        return next(op for op in self.head.ops if isinstance(op, Attend))


def with_seed(graph: Graph, find: Callable[[Graph], Op]) -> Graph:
    """Makes an output of what `find` picks, for every token. Only its readers keep fewer rows."""
    whole = graph.rewritten(lambda op: op.x if isinstance(op, OutputRows) else op)
    seed = find(whole)
    new: dict[Op, Op] = {seed: OutputRows(seed)}
    for op in whole.ops:
        if any(source in new for source in op.inputs):
            new[op] = op.with_inputs(lambda source: new.get(source, source))
    return whole.with_outputs({name: new[op] for name, op in whole.outputs.items()} | {SEED: seed})
