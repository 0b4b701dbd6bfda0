"""Many clients at once. Work is counted in steps and tokens, so no test depends on speed."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from runtime.server import delivery
from runtime.server.apis.openai import completions
from runtime.text.templates import sandbox
from support.scripted_model import user_messages
from support.serving import ASK, CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, asking
from support.text_models import CHATML
from support.waiting import wait_until


def endless(serving, **options):
    client = serving("", **options)
    (token,) = client.tokenizer.encode("z")
    client.engine.backend.script = lambda history: token
    return client


def admitted(client):
    stats = client.engine.stats()
    return stats.running + stats.waiting


def cancelled(client):
    return client.engine.stats().finished.get("cancelled", 0)


def test_200_abandoned_requests_cost_one_step(serving, gate):
    client = serving("Fine.", chunk=64)
    client.engine.backend.before_step = gate
    with ExitStack() as crowd:
        for i in range(200):
            body = asking(ROUTES[i % 4], f"{i} " * 50, stream=i % 8 < 4)
            crowd.enter_context(closing(client.send(ROUTES[i % 4], body)))
        wait_until(lambda: admitted(client) == 200)
    wait_until(lambda: cancelled(client) == 200)
    gate.open()
    usage = client.fetch(CHAT, asking(CHAT)).json["usage"]
    assert client.engine.backend.computed <= 64 + usage["total_tokens"]
    wait_until(lambda: client.engine.stats().pages_in_use == 0)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("steps", [1, 10], ids=["in prefill", "in decode"])
def test_work_stops_with_the_step_in_which_the_client_left(serving, gate, stream, steps):
    client = endless(serving, chunk=32)
    client.engine.backend.before_step = gate
    gate.allow(steps)
    with closing(client.send(COMPLETIONS, {"prompt": [7] * 100, "stream": stream})):
        wait_until(lambda: gate.arrivals == steps + 1)
    wait_until(lambda: cancelled(client) == 1)
    gate.open()
    wait_until(lambda: not admitted(client))
    assert len(client.engine.backend.batches) == steps + 1


def test_a_client_that_stops_reading_gives_up_its_slot_and_loses_nothing(serving):
    client = endless(serving, slots=1, context=8192)
    body = asking(CHAT, limit=3000, stream=True, logprobs=True, top_logprobs=1)
    with closing(client.send(CHAT, body)) as connection:
        response = connection.getresponse()
        # A fast model may outrun the writer for a moment too, so wait until it stays paused.
        for _ in range(50):
            before = client.engine.stats().generated_tokens
            assert client.fetch(CHAT, asking(CHAT, limit=2)).status == 200
            if stalled := client.engine.stats().generated_tokens == before + 2:
                break
        assert stalled
        wait_until(lambda: admitted(client) == 1)  # the step that ended the other may go on
        assert response.read().count(b'"content":"z"') == 3000


def test_requests_that_fill_the_cache_twice_over_all_finish(serving, gate):
    client = serving(lambda prompt: user_messages(prompt)[0].encode() * 12, context=512)
    client.engine.backend.before_step = gate
    texts = [f"{i:02} ok;" for i in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda text: client.fetch(CHAT, asking(CHAT, text)).json, texts)
        wait_until(lambda: admitted(client) == 12)
        gate.open()
        replies = list(replies)
    assert [r["choices"][0]["message"]["content"] for r in replies] == [t * 12 for t in texts]
    assert sum(reply["usage"]["total_tokens"] for reply in replies) > 2 * 512
    assert client.metrics()["runtime_preemptions_total"] > 0
    # A reply may arrive before the step that ended it has given its pages back.
    wait_until(lambda: client.metrics()["runtime_cache_pages_in_use"] == 0)


def test_a_full_queue_refuses_and_recovers(serving, gate):
    client = serving("Fine.", slots=1, queue=2)
    client.engine.backend.before_step = gate
    with closing(client.send(CHAT, asking(CHAT, n=2))) as first:
        wait_until(lambda: admitted(client) == 2)
        refused = client.fetch(CHAT, asking(CHAT, n=2))
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert cancelled(client) == 1  # the choice that did fit
        gate.open()
        assert first.getresponse().status == 200
    assert client.fetch(CHAT, asking(CHAT, n=2)).status == 200


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        (CHAT, b": keep-alive\n"),
        (COMPLETIONS, b": keep-alive\n"),
        (RESPONSES, b"event: response.in_progress\n"),
        (MESSAGES, b"event: ping\n"),
    ],
)
def test_health_and_keep_alives_do_not_wait_for_a_step(serving, gate, monkeypatch, route, sign):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    client = serving(b"!")
    client.engine.backend.before_step = gate
    with closing(client.send(route, asking(route, stream=True))) as connection:
        response, signs = connection.getresponse(), 0
        while signs < 3:
            line = response.readline()
            assert line
            signs += line == sign
        assert client.fetch("/health").status == 200
        wait_until(lambda: client.metrics()["runtime_requests_running"] == 1)
        assert not client.engine.backend.computed
        gate.open()
        assert b'"!"' in response.read()


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(serving, gate):
    client = endless(serving, chunk=32)
    client.engine.backend.before_step = gate
    with (
        closing(client.send(COMPLETIONS, {"prompt": [5], "stream": True})) as moving,
        closing(client.send(COMPLETIONS, {"prompt": [7] * 3000})),
    ):
        wait_until(lambda: admitted(client) == 2)
        gate.allow(1)  # this step may have been planned before either of them arrived
        response, received = moving.getresponse(), 0
        for step in range(20):
            gate.allow(1)
            while received <= step:
                received += response.readline().count(b"z")
        assert 20 * 8 <= client.engine.backend.computed < 3000


def test_metrics_count_requests_and_tokens(serving):
    client = serving(b"abc")
    before = client.metrics()
    usages = [client.fetch(CHAT, asking(CHAT)).json["usage"] for _ in range(2)]
    client.fetch(MESSAGES, {})

    def added(name):
        return client.metrics().get(f"runtime_{name}", 0) - before.get(f"runtime_{name}", 0)

    wait_until(lambda: added("requests_total") == 3)
    assert added("prompt_tokens_total") == 2 * usages[0]["prompt_tokens"]
    assert added("cached_tokens_total") == usages[0]["prompt_tokens"] - 1
    assert added("generated_tokens_total") == 8
    assert added("time_to_first_token_seconds_count") == 2
    assert 'route="/v1/messages",status="400"' in client.fetch("/metrics").text


@pytest.mark.parametrize("stream", [True, False])
def test_health_does_not_wait_for_a_large_reply_to_be_written(serving, gate, monkeypatch, stream):
    monkeypatch.setattr(completions, "finite", lambda logprob: gate(None) or logprob)
    client = endless(serving)
    body = {"prompt": [7] * 300, "echo": True, "logprobs": 0, "max_tokens": 1, "stream": stream}
    with closing(client.send(COMPLETIONS, body)) as connection:
        wait_until(lambda: gate.arrivals)
        assert client.fetch("/health").status == 200
        gate.open()
        reply = json.loads(connection.getresponse().readline().removeprefix(b"data: "))
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 301


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_ten_megabytes_in_a_past_turn_are_refused_unread(serving, monkeypatch, route):
    client, sizes = serving("Fine."), []
    encode, render = client.tokenizer._bpe.encode, sandbox.render
    monkeypatch.setattr(
        client.tokenizer._bpe, "encode", lambda t: sizes.append(len(t)) or encode(t)
    )
    monkeypatch.setattr(sandbox, "render", lambda *a: sizes.append(len(str(a))) or render(*a))
    turns = [*ASK, {"role": "assistant", "content": "word " * 2_000_000}, *ASK]
    reply = client.fetch(route, {"input" if route == RESPONSES else "messages": turns})
    assert reply.status == 400 and "context holds 4096" in reply.text
    assert sum(sizes) < 100_000


def test_past_reasoning_counts_only_if_the_template_keeps_it(serving):
    body = {"messages": [*ASK, {"role": "assistant", "reasoning_content": "word " * 300_000}, *ASK]}
    assert serving("Fine.").fetch(CHAT, body).status == 200
    keeping = CHATML.replace("m.content", "m.reasoning_content ~ m.content")
    assert "has about" in serving("Fine.", template=keeping).fetch(CHAT, body).text


def test_large_prompts_never_take_all_the_threads(serving, gate, monkeypatch):
    client = serving("Fine.")
    encode = client.tokenizer._bpe.encode

    def held_if_large(text):
        return gate(None) or [7] if len(text) > 100_000 else encode(text)

    monkeypatch.setattr(client.tokenizer._bpe, "encode", held_if_large)
    with ExitStack() as crowd:
        for _ in range(12):
            crowd.enter_context(closing(client.send(CHAT, asking(CHAT, "word " * 60_000))))
        wait_until(lambda: gate.arrivals >= 2)
        assert client.fetch(CHAT, asking(CHAT)).status == 200
        assert gate.arrivals == 2
