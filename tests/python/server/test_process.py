"""`python -m runtime.serve` on the native back end."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from runtime.backends.common import readers
from runtime.locate import DEFAULT_MODEL
from support.serving import CHAT, COMPLETIONS, ROUTES, asking, server_process
from support.tiny_models import tiny_model
from support.waiting import PATIENCE, wait_until


@pytest.fixture
def tiny(tmp_path):
    flags = ["-m", tiny_model("granitemoe").folder, "-t", 1, "-c", 512, "-np", 4, "-a", "tiny"]
    with server_process(tmp_path / "log", *flags, "-n", 6) as client:
        client.log = tmp_path / "log"
        yield client


@pytest.mark.parametrize("signals", [1, 2])
def test_one_signal_drains_and_a_second_drops(tiny, signals):
    body = json.dumps(asking(COMPLETIONS, ignore_eos=True)).encode()
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n"
    with tiny.connect() as idle, tiny.connect() as busy, busy.makefile("rb") as incoming:
        busy.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert incoming.readline().startswith(b"HTTP/1.1 100")  # the request is in progress
        tiny.process.send_signal(signal.SIGTERM)
        assert idle.recv(1) == b""
        if signals == 1:
            busy.sendall(body)
            reply = json.loads(incoming.read().rpartition(b"\r\n\r\n")[2])
            assert (reply["model"], reply["usage"]["completion_tokens"]) == ("tiny", 6)
        else:
            tiny.process.send_signal(signal.SIGTERM)
        assert tiny.process.wait(PATIENCE) == (0 if signals == 1 else 130)
    assert "Traceback" not in tiny.log.read_text()


def one_of_everything(client, number):
    draw = random.Random(number)
    route, kind = draw.choice(ROUTES), draw.randrange(10)
    text = f"{number % 7} " * draw.randrange(60) + str(number)
    body = asking(route, text, stream=draw.random() < 0.5)
    if kind == 0:
        assert client.fetch(route, body | {"top_p": 7}).status == 400
    elif kind == 1:
        with closing(client.send(route, asking(route, text, 300, stream=True))) as connection:
            assert draw.random() < 0.5 or connection.getresponse().readline()
    else:
        n = 2 if route in (CHAT, COMPLETIONS) else 1
        extras = {2: {"regex": "[a-c]{3}"}, 3: {"n": n, "seed": number}, 4: {"stop": "e"}}
        reply = client.fetch(route, body | extras.get(kind, {}))
        assert reply.status == 200 and '"error":{' not in reply.text


def test_resources_level_off_in_a_soak(tiny):
    process = Path(f"/proc/{tiny.process.pid}")

    def descriptors():
        return len([*(process / "fd").iterdir()])

    def use_after(numbers):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: one_of_everything(tiny, number), numbers))
        busy = ("requests_running", "requests_waiting", "cache_pages_in_use")
        wait_until(lambda: not any(tiny.metrics()[f"runtime_{name}"] for name in busy))
        # All that stays open is the two pipes to the template's process.
        wait_until(lambda: descriptors() <= at_start + 2)
        threads = len([*(process / "task").iterdir()])
        return tiny.metrics()["process_resident_memory_bytes"] / 2**20, threads, descriptors()

    assert tiny.fetch("/health").status == 200
    time.sleep(readers._SECONDS_TO_RETIRE + 1)  # or the load's threads would hide a leak of others
    at_start = descriptors()
    early, late = use_after(range(500)), use_after(range(500, 2000))
    print(f"MiB, threads and descriptors after 500 requests: {early}; after 2000: {late}")
    assert late[0] - early[0] < 4 and late[1] == early[1]
    whole_cache = {"prompt": [9] * 511, "max_tokens": 1}
    assert tiny.fetch(COMPLETIONS, whole_cache).status == 200
    assert "Traceback" not in tiny.log.read_text()


def test_granite_completes_a_tool_call_round_trip(tmp_path):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    messages = asking(CHAT, "What is the weather in Boston?")["messages"]
    options = {"model": "any", "tools": [{"type": "function", "function": function}]}
    flags = ["-m", DEFAULT_MODEL, "-c", 1024, "--temp", 0, "-n", 48]
    with server_process(tmp_path / "log", *flags) as client:
        first = client.openai.chat.completions.create(messages=messages, **options)
        (call,) = first.choices[0].message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Boston"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        messages += [first.choices[0].message, result]
        second = client.openai.chat.completions.create(messages=messages, **options)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
