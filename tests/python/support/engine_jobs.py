"""Short ways to put a greedy request to an engine and to read it out."""

from runtime.engine import Request, Sampling
from runtime.engine.speculation.step_costs import StepCosts
from support.scripted_backend import continuation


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


def check_traffic(engine, draw, texts, rounds, *, most_new, reply_length):
    """Requests that part from earlier `texts` run in fours, of which one is cancelled."""
    for _ in range(rounds):
        starts = [known[: draw.randint(1, 55)] for known in draw.choices(texts, k=4)]
        prompts = [start + draw.choices(range(3), k=draw.randint(0, most_new)) for start in starts]
        jobs = [submit(engine, prompt, reply_length) for prompt in prompts]
        engine.read(jobs[0])
        engine.cancel(jobs[0])
        for prompt, job in zip(prompts[1:], jobs[1:], strict=True):
            reply, _ = finish(engine, job)
            assert reply == continuation(engine.backend.script, prompt, reply_length)
            texts.append(prompt + reply)
    assert engine.stats().pages_in_use == 0
    assert all(w.available == w.pool.pages for w in engine._scheduler.pool.windows)
