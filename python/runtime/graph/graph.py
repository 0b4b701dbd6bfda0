"""A whole model as a list of ops."""

from runtime.graph.ops import DeltaNet, Embed, Experts, LatentAttention, Op, StageInput, StageOutput
from runtime.graph.weight import Weight


class Graph:
    """Every op that `logits` depends on, inputs before their users."""

    def __init__(self, logits: Op, context_length: int) -> None:
        self.logits = logits
        self.context_length = context_length
        self.ops = _in_dependency_order(logits)

    @property
    def vocab_size(self) -> int:
        return self.logits.vocab_size if isinstance(self.logits, StageOutput) else self.logits.width

    @property
    def entry(self) -> Embed | StageInput:
        return next(op for op in self.ops if isinstance(op, Embed | StageInput))

    @property
    def is_recurrent(self) -> bool:
        """Whether a sequence has a state besides its pages, which cannot be taken back."""
        return any(isinstance(op, DeltaNet) for op in self.ops)

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights))

    def weights_per_token(self) -> list[tuple[Weight, float]]:
        """Each weight that a decoded token multiplies by, and the share of it that is read."""
        shares: list[tuple[Weight, float]] = []
        for op in self.ops:
            if isinstance(op, Experts):
                shares += [(w, op.route.top_k / op.route.logits.width) for w in op.weights]
            elif isinstance(op, LatentAttention):
                shares += [(op.query_to_latent, 1.0), (op.latent_to_value, 1.0)]
            elif not isinstance(op, Embed):
                shares += [(weight, 1.0) for weight in op.weights]
        return shares

    def bytes_read(self, rows: int) -> float:
        """Of weights, in one step: rows share a weight, but each picks its own experts."""
        shares = self.weights_per_token()
        return sum(weight.nbytes * (1 - (1 - share) ** rows) for weight, share in shares)


def _in_dependency_order(last: Op) -> list[Op]:
    # Iterative: the residual stream of a deep model is longer than Python's stack.
    ordered: dict[Op, None] = {}
    pending = [last]
    while pending:
        missing = [op for op in pending[-1].inputs if op not in ordered]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
