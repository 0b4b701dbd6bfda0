"""A whole model as a list of ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from runtime.graph.ops import Embed, Input, Lookup, Op, OutputRows
from runtime.graph.weight import Weight

EVERY_ROW = 1 << 30  # a lookback longer than any text


class Graph:
    """Every op that the named outputs depend on, inputs before their users.

    A step returns the first output, which for a whole model is `logits`. A graph without those,
    such as an early stage of a pipeline, is told the size of the vocabulary. Back ends may
    skip rows only of the outputs that have `lookbacks`, which `passes/rows.py` describes.
    """

    def __init__(
        self,
        outputs: Mapping[str, Op],
        context_length: int,
        vocab_size: int = 0,
        lookbacks: Mapping[str, int] | None = None,
    ) -> None:
        self.outputs = dict(outputs)
        self.lookbacks = dict(lookbacks or {})
        self.context_length = context_length
        self.vocab_size = vocab_size or outputs["logits"].width
        self.ops = _in_dependency_order(outputs.values())

    @property
    def inputs(self) -> dict[str, Input]:
        """What a batch must give besides tokens."""
        return {op.name: op for op in self.ops if isinstance(op, Input)}

    @property
    def embedding_width(self) -> int:
        """Of the embeddings that may stand for tokens; 0 if none may."""
        if any(op.needs_tokens for op in self.ops):
            return 0
        return next((op.width for op in self.ops if isinstance(op, Embed) and op.main), 0)

    @property
    def is_recurrent(self) -> bool:
        """Whether a sequence has a state besides its pages."""
        return any(op.is_recurrent for op in self.ops)

    @cached_property
    def users(self) -> dict[Op, list[Op | str]]:
        """The ops that read each op, and the names under which it is an output."""
        users: dict[Op, list[Op | str]] = {op: [] for op in self.ops}
        for op in self.ops:
            for source in op.inputs:
                users[source].append(op)
        for name, op in self.outputs.items():
            users[op].append(name)
        return users

    def has_one_user(self, op: Op) -> bool:
        """If so, that user may be fused with it."""
        return len(self.users[op]) == 1

    @cached_property
    def on_outputs(self) -> set[Op]:
        """The ops that have a row for each of the batch's outputs, and not for each token."""
        found: set[Op] = set()
        for op in self.ops:
            if isinstance(op, OutputRows) or found.intersection(op.inputs):
                found.add(op)
        return found

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights))

    @property
    def tables(self) -> list[Weight]:
        """Those that stay in the model's file, and are not among the `weights`."""
        return list(dict.fromkeys(op.table for op in self.ops if isinstance(op, Lookup)))

    def weights_per_token(self) -> list[tuple[Weight, float]]:
        """Each weight that a decoded token multiplies by, and the share of it that is read."""
        return [share for op in self.ops for share in op.weight_shares]

    def bytes_read(self, rows: int) -> float:
        """Of weights, in one step: rows share a weight, but each picks its own experts."""
        shares = self.weights_per_token()
        return sum(weight.nbytes * (1 - (1 - share) ** rows) for weight, share in shares)

    def with_outputs(self, outputs: Mapping[str, Op]) -> Graph:
        return Graph(outputs, self.context_length, self.vocab_size, self.lookbacks)

    def with_lookbacks(self, lookbacks: Mapping[str, int]) -> Graph:
        return Graph(self.outputs, self.context_length, self.vocab_size, lookbacks)

    def rewritten(self, rewrite: Callable[[Op], Op]) -> Graph:
        """`rewrite` gets each op with its inputs already rewritten, and gives its replacement."""
        new: dict[Op, Op] = {}
        for op in self.ops:
            new[op] = rewrite(op.with_inputs(new.__getitem__))
        return self.with_outputs({name: new[op] for name, op in self.outputs.items()})


def _in_dependency_order(outputs: Iterable[Op]) -> list[Op]:
    # Iterative: the residual stream of a deep model is longer than Python's stack.
    ordered: dict[Op, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        missing = [op for op in pending[-1].inputs if op not in ordered]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
