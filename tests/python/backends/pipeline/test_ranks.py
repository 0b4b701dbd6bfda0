"""Real ranks, in processes of their own on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from runtime import LLM, Sampling
from support import pipeline_script
from support.pipeline_script import free_port
from support.serving import ASK, CHAT, Client, asking
from support.tiny_adapters import tiny_adapter
from support.tiny_models import tiny_model
from support.waiting import PATIENCE, wait_until

LOST = "the pipeline has lost a rank"
AS_ON_HOSTS = {"MASTER_ADDR": "127.0.0.1", "RUNTIME_PIPELINE_KEY": "a secret"}


@pytest.fixture
def start_ranks(tmp_path):
    """Takes each rank's arguments. As on separate hosts, no launcher ends them together."""

    def start(*commands):
        shared = AS_ON_HOSTS | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(len(commands))}
        return [launch(command, rank, shared) for rank, command in enumerate(commands)]

    def launch(command, rank, shared):
        log = tmp_path / f"rank{rank}.log"
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=os.environ | shared | {"RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(log.open("w")),
            text=True,
        )
        process.log = log.read_text
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


def test_torchrun_chats_as_one_process_does():
    folder = tiny_model("qwen3moe").folder
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    result = subprocess.run(
        [sys.executable, *launcher, "-m", "runtime.chat", "-m", folder, "--temp", "0", "-n", "20"],
        input=b"Hi",
        capture_output=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr.decode()
    assert b"2 ranks" in result.stderr and b"error" not in result.stderr
    with LLM(folder) as llm:
        expected = llm.chat(ASK, Sampling(temperature=0, max_tokens=20)).text
    assert expected and result.stdout.decode().removesuffix("\n") == expected.removesuffix("\n")


def test_three_ranks_give_one_processs_logits_and_notice_a_silent_one(start_ranks, tmp_path):
    files = [tiny_model("v3").folder, tiny_adapter("v3").folder]
    first, second, third = start_ranks(*[[pipeline_script.__file__, *files, tmp_path / "out"]] * 3)
    with pipeline_script.load(*files) as llm:
        expected = pipeline_script.answers(llm)
    assert first.stdout.readline() == "answered\n", first.log()
    with np.load(tmp_path / "out.npz") as actual:
        for name, values in expected.items():
            np.testing.assert_array_equal(actual[name], values, name)
    assert expected["branch"][0] == 90

    third.send_signal(signal.SIGUSR1)
    time.sleep(1.2)  # its shorter patience counts from the next heartbeat
    second.send_signal(signal.SIGSTOP)  # its connections stay open, as when a host loses power
    assert LOST in first.communicate("\n", PATIENCE)[0], first.log()
    assert first.returncode == 0
    assert third.wait(PATIENCE) == 1 and LOST in third.log()


def test_a_killed_rank_fails_the_open_requests_and_ends_the_server(start_ranks):
    serve = ["-m", "runtime.serve", "-m", tiny_model("qwen3moe").folder, "--port", 0, "-t", 1]
    first, second = start_ranks(serve, [*serve, "--device", "hybrid-cpu"])
    wait_until(lambda: "Ready at" in first.log() or first.poll() is not None)
    assert "rank 1: torch on the CPU" in first.log() and "Listening" not in second.log()
    client = Client(re.search(r"Ready at (\S+)\n", first.log())[1])
    assert client.fetch(CHAT, asking(CHAT, limit=5)).json["usage"]["completion_tokens"] == 5

    second.send_signal(signal.SIGSTOP)  # holds the request open
    with closing(client.send(CHAT, asking(CHAT, "Again", limit=5))) as connection:
        wait_until(lambda: client.metrics()["runtime_requests_running"])
        second.kill()
        response = connection.getresponse()
        assert response.status == 500 and LOST in json.load(response)["error"]["message"]
    assert first.wait(PATIENCE) == 1
    assert first.log().splitlines()[-1].startswith(f"error: {LOST}")


def test_ranks_with_different_models_refuse_to_start(start_ranks):
    bench = ["-m", "runtime.bench", "-m", tiny_model("qwen3moe").folder]
    for process in start_ranks(bench, [*bench, "--quantize", "q8_0"]):
        assert process.wait(PATIENCE) == 1
        assert "error: rank 1 has another model" in process.log()
