"""Short ways to put a greedy request to an engine and to read it out."""

from runtime.engine import Request, Sampling
from runtime.engine.speculation.step_costs import StepCosts


class FreeRows(StepCosts):
    """Every guess is worth verifying, whatever the clock says."""

    def __init__(self):
        super().__init__(lambda rows: 1)

    def relative(self, sequences, rows):
        return 1.0

    def observe(self, sequences, rows, seconds):
        pass


def submit(engine, prompt, max_tokens, **options):
    sampling = Sampling(temperature=0, max_tokens=max_tokens)
    return engine.submit(Request(list(prompt), sampling, **options))


def finish(engine, job):
    """The ids not yet read, and the last update."""
    ids = []
    while True:
        update = engine.read(job)
        ids += [token.id for token in update.tokens]
        if update.finish_reason:
            return ids, update


def complete(engine, prompt, max_tokens, **options):
    return finish(engine, submit(engine, prompt, max_tokens, **options))
