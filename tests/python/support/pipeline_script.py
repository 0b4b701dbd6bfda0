"""What each rank of a test runs: `MODEL ADAPTER OUTPUT`. The test imports it to run alone."""

import os
import signal
import socket
import sys

import numpy as np

from runtime import LLM, ModelError, Sampling

TOKENS = list(range(10, 210))
GREEDY = Sampling(temperature=0, max_tokens=12)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def load(model, adapter):
    options = {"device": "cpu", "threads": 1, "chunk": 8, "deterministic": True}
    return LLM(model, lora=adapter, model_draft=model, disk_cache=1, **options)


def answers(llm):
    embeddings = np.random.default_rng(0).standard_normal((100, 128))
    llm.generate(TOKENS, GREEDY)
    branch = llm.generate([*TOKENS[:90], 7], GREEDY)  # from a copy of half a page
    return {
        "adapted": llm.logits(TOKENS),
        "base": llm.logits(TOKENS, adapter=False),
        "embedded": llm.logits(embeddings),
        "branch": np.array([branch.cached_tokens, *branch.tokens]),
    }


def _main(model, adapter, output):
    """Between the two lines that it prints, the test stops a rank."""
    from runtime.backends.pipeline import ring

    signal.signal(signal.SIGUSR1, lambda *_: setattr(ring, "PATIENCE", 1))
    with load(model, adapter) as llm:
        if os.fork() == 0:
            sys.exit()  # through `close` and the exit handlers
        os.wait()
        np.savez(output, **answers(llm))
        input("answered\n")
        try:
            llm.generate(TOKENS, GREEDY)
        except ModelError as error:
            print(error)


if __name__ == "__main__":
    _main(*sys.argv[1:])
