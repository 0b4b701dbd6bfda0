"""What the property tests share. scripts/check/fuzz.py runs them longer, from a new seed."""

import json
import os
from contextlib import contextmanager

import numpy as np
from hypothesis import HealthCheck, Phase, event, settings
from hypothesis import strategies as st

from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.text import Tokenizer
from support.backend_runs import logits_of

FUZZ_SCALE = float(os.environ.get("FUZZ_SCALE", 0))

EDGES = [0, 1, 2, 3, 4, 8, 31, 32, 33, 64, 96, 128, 256, 4096, 2**16, 2**24, 2**31 - 1]
INTEGERS = st.sampled_from([*EDGES, -1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)])
FLOATS = st.sampled_from([0.0, 0.5, 1.0, 1.0001, -1.0, 1e-45, 1e-300, 9e37, 1e300, np.inf, np.nan])
WORDS = st.sampled_from(["", " ", "a b", "\0", "\n", "\ud800", "é", "<0x00>", "yarn", "x" * 200])
SCALARS = INTEGERS | FLOATS | WORDS | st.booleans()
JSON_VALUES = st.one_of(
    INTEGERS, SCALARS, st.none(), st.lists(SCALARS, max_size=4), st.dictionaries(WORDS, SCALARS)
)


def examples(count):
    return settings(
        max_examples=max(1, round(count * (FUZZ_SCALE or 1))),
        derandomize=not FUZZ_SCALE,
        phases=[Phase.generate] if FUZZ_SCALE else list(Phase),  # shrinking takes minutes
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def accepted_or_refused():
    """A refusal is a ModelError. Random weights may overflow, which numpy need not say."""
    try:
        with np.errstate(all="ignore"):
            yield
        event("accepted")
    except ModelError:
        event("refused")


def run_model(checkpoint):
    """Through the plan, the importers and the kernels, in prefill and decode."""
    graph = build_graph(checkpoint)
    assert logits_of(graph, [0, 0, 0], [2], context=64).shape == (3, graph.vocab_size)


def run_tokenizer(metadata):
    tokenizer = Tokenizer.from_metadata(metadata)
    tokens = tokenizer.encode("the w1 <s>é中\n", parse_special=True)
    assert all(0 <= token < tokenizer.vocab_size for token in tokens)
    tokenizer.decode(range(min(tokenizer.vocab_size, 400))).encode()


def edited(data, original):
    """JSON data with a few of its values, at any depth, replaced or removed."""
    root = json.loads(json.dumps(original))
    for _ in range(data.draw(st.integers(1, 2))):
        value = parent = root
        while isinstance(value, dict | list) and value:
            places = list(value) if isinstance(value, dict) else range(len(value))
            parent, place = value, data.draw(st.sampled_from(places))
            value = parent[place] if data.draw(st.integers(0, 4)) < 4 else None
        if parent and data.draw(st.integers(0, 7)) < 7:
            parent[place] = data.draw(JSON_VALUES)
        elif parent:
            del parent[place]
    return root


def damaged(whole, stop=None):
    """A strategy for `whole` with bytes before `stop` overwritten, inserted or removed."""
    numbers = INTEGERS.map(lambda number: (number % 2**64).to_bytes(8, "little"))
    news = st.binary(min_size=1, max_size=2) | numbers
    places = st.integers(0, 2**32).map(lambda n: n * 2654435761 % (stop or len(whole)))
    splices = st.tuples(places, news, st.sampled_from([None, None, None, 0, 20, len(whole)]))

    def apply(splices):
        data = bytearray(whole)
        for place, new, removed in splices:
            data[place : place + (len(new) if removed is None else removed)] = new
        return bytes(data)

    return st.lists(splices, min_size=1, max_size=3).map(apply)
