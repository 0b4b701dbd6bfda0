"""Drafting with an MTP head, on tiny models."""

import shutil
from contextlib import closing
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime.backends.common.options import BackendOptions
from runtime.engine import Request, Sampling
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.graph.passes.seeds import SEED
from runtime.graph.reference import Reference
from runtime.loader import Loader
from runtime.machine import read_machine
from runtime.mtp import HeadChoice
from support.engine_jobs import FreeRows, complete, finish
from support.hybrid import open_device
from support.llama_cpp_heads import converted, folder_with_head
from support.logits import row_errors
from support.synthetic import write_synthetic
from support.tiny_heads import tiny_head
from support.tiny_models import tiny_model

DRAWN = ["glm5-next", "qwen4exp", "nemotron3-latent"]
RIGHT = {"always": lambda at: True, "never": lambda at: False, "sometimes": lambda at: at % 5 > 1}


def opened(path, speculate, device="cpu", **options):
    if device == "cuda":
        open_device(device).close()  # or skips
    usual = {"threads": 1, "context": 256, "chunk": 32, "deterministic": device == "cpu"}
    loader = Loader(model=path, speculate=speculate, device=device, **usual | options)
    return closing(loader.responder().engine)


def with_head(name):
    is_drawn = name in (*DRAWN, "qwen4-moe")
    return replace(tiny_model(name), folder=folder_with_head(name)) if is_drawn else tiny_head(name)


def watch(engine, observe):
    """Hands each guess's position, token and new seed to `observe`, which may overrule it."""
    backend = engine._head.backend
    real = backend.guess

    def guess(batch):
        guessed = real(batch)
        places = batch.past + np.diff(batch.offsets) - 1
        for row, (at, token) in enumerate(zip(places, batch.tokens[batch.outputs], strict=True)):
            seen = observe(int(at), int(token), guessed.tokens[row], guessed.seeds[row])
            if seen is not None:
                guessed.tokens[row], guessed.confidences[row] = seen, 1.0
        return guessed

    backend.guess = guess


def model_seeds(engine):
    """Fills with the latest seed at each position, of one sequence."""
    found, real = {}, engine._head.follow

    def follow(chunks, batch):
        found.update(enumerate(engine.backend.output(SEED, batch), int(batch.past[0])))
        real(chunks, batch)

    engine._head.follow = follow
    return found


def script(engine, texts, is_right):
    following = {(at, t[at]): t[at + 1] for t in texts for at in range(len(t) - 1)}
    size = engine.backend.vocab_size
    watch(engine, lambda at, token, *_: (following.get((at, token), 0) + (not is_right(at))) % size)


class EvenTokens:
    def restrict(self, logits):
        logits[1::2] = -np.inf

    def accept(self, token):
        pass


def requests(tokens):
    """Together they outgrow the cache, and each crosses the edge of a page."""
    greedy, seeded = (Sampling(temperature=t, seed=7, max_tokens=30) for t in (0, 0.9))
    return [
        Request(tokens[:55], greedy),
        Request(tokens[5:55], seeded),
        Request(tokens[10:70], greedy, constraint=EvenTokens()),
    ]


def drafted_replies(engine, asked, to_cancel):
    engine._speculator.costs = FreeRows()
    cancelled = engine.submit(to_cancel)
    while not engine.read(cancelled).tokens:
        pass
    engine._try_step()
    engine.cancel(cancelled)
    jobs = [engine.submit(request) for request in asked]
    replies = [finish(engine, job)[0] for job in jobs]
    assert engine.stats().preemptions
    return replies


@pytest.mark.parametrize("name", ["v3", "v4", "glm-5", "qwen3.5", "qwen4exp"])
def test_replies_are_those_of_plain_decoding(name):
    tiny = with_head(name)
    asked = requests(tiny.tokens)
    with opened(tiny.folder, "off") as engine:
        expected = [finish(engine, engine.submit(request))[0] for request in asked]
    texts = [[*request.prompt, *reply] for request, reply in zip(asked, expected, strict=True)]
    for kind, is_right in RIGHT.items():
        with opened(tiny.folder, "mtp") as engine:
            script(engine, texts, is_right)
            assert drafted_replies(engine, asked, asked[1]) == expected
            stats = engine.stats()
            share = stats.accepted_tokens / stats.drafted_tokens
            assert {"always": share > 0.9, "never": share < 0.05}.get(kind, 0.1 < share < 0.9)
            assert kind != "always" or stats.drafted_tokens > stats.steps  # chained, or batched


class Dictation:
    """A grammar that allows one text, and keeps the logits that each token was drawn from."""

    def __init__(self, text):
        self.text, self.rows = text, []

    def restrict(self, logits):
        token, self.rows = self.text[len(self.rows)], [*self.rows, logits.copy()]
        logits[np.arange(len(logits)) != token] = -np.inf

    def accept(self, token):
        pass


@pytest.mark.parametrize("device", ["hybrid-cpu", "cuda"])
@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3.5", "always"), ("qwen3.5", "never"), ("v4", "sometimes")]
)
def test_on_a_gpu_each_token_is_drawn_from_the_right_logits(device, name, kind):
    """Its rounding depends on the rows of a step, so the texts are dictated."""
    tiny = tiny_head(name)
    plain, replies = requests(tiny.tokens), [tiny.tokens[n : n + 30] for n in (0, 7, 20)]
    asked = [replace(r, constraint=Dictation(t)) for r, t in zip(plain, replies, strict=True)]
    with opened(tiny.folder, "mtp", device) as engine:
        script(engine, [[*r.prompt, *r.constraint.text] for r in asked], RIGHT[kind])
        assert drafted_replies(engine, asked, plain[1]) == replies
        assert (engine.stats().accepted_tokens > 20) == (kind != "never")
        assert all(bucket.replay for bucket in engine._head.backend._buckets.values())
    graph = build_graph(Loader(model=tiny.folder).checkpoint())
    for request, reply in zip(asked, replies, strict=True):
        expected = Reference([*request.prompt, *reply[:-1]]).outputs(graph)["logits"][-30:]
        assert np.quantile(row_errors(np.array(request.constraint.rows), expected), 0.8) < 0.02


@pytest.mark.parametrize(
    ("name", "start", "device"),
    [
        *product(["glm4moe", "v4"], ["cold", "prefix cache", "disk cache", "paused"], ["cpu"]),
        *product(["v3", "v4", "glm-5"], ["cold"], ["hybrid-cpu", "cuda"]),
        *product(DRAWN, ["paused"], ["cpu", "hybrid-cpu", "cuda"]),
        ("qwen4-moe", "cold", "cpu"),
        ("qwen3.5", "paused", "cuda"),
        ("glm4moe", "prefix cache", "hybrid-cpu,hybrid-cpu"),
        ("glm4moe", "disk cache", "hybrid-cpu"),
    ],
)
def test_the_head_sees_the_whole_text(name, start, device, monkeypatch):
    """Only the seed before the first computed token is lost, and zeros stand in for it."""
    monkeypatch.setattr("runtime.backends.gpu.drafting.plan._CHUNK", 20)
    tiny, seen = with_head(name), {}
    options = {"disk_cache": float(start == "disk cache"), "device": device}
    if start == "disk cache":
        with opened(tiny.folder, "mtp", **options) as engine:
            complete(engine, tiny.tokens, 1)
    with opened(tiny.folder, "mtp", **options) as engine:
        if start == "prefix cache":
            complete(engine, [*tiny.tokens[:67], 5, 5, 5], 1)
        engine._speculator.max_draft, real = 1, engine._head.guess
        watch(engine, lambda at, _, token, seed: seen.update({at: (token, seed.copy())}))
        computed = model_seeds(engine)
        if start == "paused":  # over the end of a page, and then for a few rows and for many
            lengths = {67, 68, 71, 72, 85, 86}
            engine._head.guess = lambda chunks, *rest: (
                real(chunks, *rest) if {len(s.tokens) for s in chunks} & lengths else {}
            )
        prompt, count = (tiny.tokens[:58], 30) if start == "paused" else (tiny.tokens, 12)
        reply, update = complete(engine, prompt, count)
    assert update.cached_tokens == {"prefix cache": 67, "disk cache": 64}.get(start, 0)
    checkpoint, text = Loader(model=tiny.folder).checkpoint(), prompt + reply
    graphs = HeadChoice(BackendOptions(device="cpu")).wire(checkpoint, build_graph(checkpoint))[0]
    seeds = np.roll(Reference(text).outputs(graphs.model)[SEED], 1, axis=0)
    if name in DRAWN:  # whose texts have near ties, at which rounding changes the model's rows
        seeds[1:] = [computed[position] for position in range(len(text) - 1)]
    seeds[[0, update.cached_tokens]] = 0
    expected = Reference(text, inputs={SEED: seeds}).outputs(graphs.head)
    tokens, following = map(np.array, zip(*seen.values(), strict=True))
    assert len(seen) > 4
    assert np.median(row_errors(following, expected[SEED][list(seen)])) < 0.01
    assert np.mean(tokens == expected["logits"][list(seen)].argmax(1)) > 0.6


def test_a_state_saved_at_exit_has_the_rows_of_a_paused_head():
    tiny, seeds = tiny_head("qwen3.5"), []

    def first_turn(engine):
        with patch.object(engine._head, "guess", return_value={}):
            return tiny.tokens[:20] + complete(engine, tiny.tokens[:20], 20)[0]

    def second_turn(engine, text):
        seeds.append(seen := {})
        watch(engine, lambda at, _, __, seed: seen.update({at: seed.copy()}))
        assert complete(engine, text, 3)[1].cached_tokens == len(text) - 1

    with opened(tiny.folder, "mtp") as engine:
        second_turn(engine, first_turn(engine))
    with opened(tiny.folder, "mtp", disk_cache=1) as engine:
        text = first_turn(engine)
    with opened(tiny.folder, "mtp", disk_cache=1) as engine:
        second_turn(engine, text)
    np.testing.assert_array_equal(*(seen[len(text)] for seen in seeds))


def test_a_shortlist_guesses_the_first_tokens_and_those_of_the_text(monkeypatch):
    monkeypatch.setattr("runtime.backends.cpu.shortlist.LEAST_ROWS", 96)
    tiny, seen = tiny_head("glm4moe"), []
    with opened(tiny.folder, "mtp", tensor_parallel=2, threads=2) as engine:
        shortlist = engine._head.backend._shortlist

        def note(at, last, token, seed):
            listed = [shortlist.token(row) for row in range(96)]
            assert last in listed
            assert listed[:48] == list(range(48))
            seen.append((token, listed, seed.copy()))

        watch(engine, note)
        complete(engine, tiny.tokens, 20)
        matrix = engine._head.backend.plan.output.weight.floats()
    assert max(token for token, _, _ in seen) >= 96
    for token, listed, seed in seen:
        assert matrix[token] @ seed == pytest.approx((matrix[listed] @ seed).max(), rel=0.02)


@pytest.mark.parametrize("together", [False, True])
def test_a_shortlist_learns_only_from_its_own_scope(together, monkeypatch):
    monkeypatch.setattr("runtime.backends.cpu.shortlist.LEAST_ROWS", 96)
    tiny = tiny_head("glm4moe")

    def guesses(other_text, other_scope):
        with opened(tiny.folder, "mtp", deterministic=True) as engine:
            backend, made = engine._head.backend, []
            real = backend.guess

            def guess(batch):
                guessed = real(batch)
                ends = (batch.past + np.diff(batch.offsets)).tolist()
                made.extend(t for t, end in zip(guessed.tokens, ends, strict=True) if end < 30)
                return guessed

            backend.guess = guess
            monkeypatch.setattr("runtime.engine.speculation.head._MAX_CHAIN", 1)
            sampling = Sampling(temperature=0, max_tokens=16)
            other = engine.submit(Request(other_text, sampling, scope=other_scope))
            if not together:
                finish(engine, other)
            finish(engine, engine.submit(Request([1, 2, 3], sampling, scope="own")))
        assert made
        return made

    texts = [list(range(first, first + 48)) for first in (112, 208)]
    assert guesses(texts[0], "other") == guesses(texts[1], "other")
    assert guesses(texts[0], "own") != guesses(texts[1], "own")


@pytest.mark.parametrize("kind", ["always", "never"])
def test_by_default_a_head_is_asked_as_long_as_it_pays(kind, monkeypatch):
    tiny, asked = tiny_head("glm4moe"), []
    request = Request(tiny.tokens[:8], Sampling(temperature=5, seed=1, max_tokens=240))
    with opened(tiny.folder, "off") as engine:
        expected = finish(engine, engine.submit(request))[0]
    monkeypatch.setattr("runtime.engine.speculation.head.perf_counter", iter(range(9999)).__next__)
    with opened(tiny.folder, None) as engine:
        engine._speculator.costs = FreeRows()
        engine._speculator.costs.plain_seconds = 5  # steps of the head
        script(engine, [[*request.prompt, *expected]], RIGHT[kind])
        watch(engine, lambda at, *_: asked.append(at))
        assert finish(engine, engine.submit(request))[0] == expected
        steps = engine.stats().steps
    assert steps < 60 if kind == "always" else sum(at > 128 for at in asked) <= 2


@pytest.mark.parametrize("fault", ["missing", "misshapen", "stray", "of integers"])
def test_a_damaged_head_stops_only_those_who_asked_for_it(fault, tmp_path, caplog):
    folder = shutil.copytree(tiny_head("glm4moe").folder, tmp_path / "m")
    tensors = load_file(file := folder / "model.safetensors")
    weight = tensors.pop(name := "model.layers.3.eh_proj.weight")
    tensors |= {
        "missing": {},
        "misshapen": {name: weight[:64].copy()},
        "stray": {name: weight, "model.layers.3.gain.weight": weight.copy()},
        "of integers": {name: weight.astype(np.int16)},
    }[fault]
    save_file(tensors, file)
    with opened(folder, None) as engine:
        assert len(complete(engine, [1, 2, 3], 4)[0]) == 4
    assert "without the head" in caplog.text
    with pytest.raises(ModelError, match=r"tensor|shapes"):
        opened(folder, "mtp")


def test_a_model_without_a_head_says_so():
    with pytest.raises(ModelError, match="has no MTP head"):
        opened(tiny_model("glm4moe").folder, "mtp")


def test_a_default_context_makes_room_for_the_head(monkeypatch, caplog):
    machine = replace(read_machine(), available_memory=72 << 20)
    monkeypatch.setattr("runtime.backends.common.options.read_machine", lambda: machine)
    options = {"context": None, "override_kv": {"deepseek2.context_length": 1 << 20}}
    with opened(tiny_head("v3").folder, "lookup", **options) as engine:
        longest = engine.backend.context
    with opened(tiny_head("v3").folder, None, **options) as engine:
        assert engine._head, caplog.text
        assert 32768 <= engine.backend.context < longest
        plans = engine.backend.plan, engine._head.backend.plan
        assert sum(plan.total().total for plan in plans) <= machine.available_memory


def test_a_head_s_file_in_the_wrong_place_is_refused(tmp_path):
    _, head = converted(tiny_head("v4").folder, tmp_path / "m.gguf")
    with pytest.raises(ModelError, match="only an MTP head; give it with -md"):
        opened(head, None)
    with pytest.raises(ModelError, match="another model's head"):
        opened(tiny_model("v3").folder, None, model_draft=head)
    with pytest.raises(ModelError, match="has no MTP head"):
        opened(tiny_model("v3").folder, "mtp", model_draft=tiny_model("llama").folder)
    with pytest.raises(ModelError, match="only an MTP head"):  # which shares the model's ends
        build_graph(replace(Loader(model=head).checkpoint(), tensors={}))


def test_a_synthetic_head_in_the_file_and_through_md(tmp_path):
    sizes = {"layers": 1, "hidden": 64, "heads": 2, "vocab": 320, "dense_ff": 64, "experts": 0}
    plain = write_synthetic(tmp_path / "plain.gguf", "v2-lite", "q8_0", **sizes)
    whole = write_synthetic(tmp_path / "mtp.gguf", "v2-lite", "q8_0", **sizes, mtp=True)
    for path, draft in ((whole, None), (plain, whole)):
        with opened(path, "mtp", model_draft=draft) as engine:
            complete(engine, [5, 6, 7], 6)
            assert engine.stats().drafted_tokens
