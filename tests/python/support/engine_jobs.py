"""Short ways to put a greedy request to an engine and to read it out."""

from runtime.engine import Request, Sampling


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
