"""Whole programs on real files, with experts that come late or stay on disk."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from runtime import LLM, Sampling
from runtime.errors import ModelError
from runtime.loader import Loader
from support.engine_jobs import complete
from support.gguf_files import GgufContents
from support.on_disk import hold_only, never_idle
from support.serving import COMPLETIONS, asking, server_process, server_thread
from support.synthetic import write_synthetic
from support.tiny_adapters import tiny_adapter
from support.tiny_heads import tiny_head
from support.tiny_models import tiny_model
from support.waiting import PATIENCE, wait_until

SMALL = {"threads": 2, "context": 256, "device": "cpu", "deterministic": True}
SCORED = Sampling(temperature=0, max_tokens=6, logprobs=3, ignore_eos=True)
MIB = 2**20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of 340 MiB, nearly all experts."""
    sizes = {"layers": 13, "hidden": 512, "heads": 2, "vocab": 1024, "expert_ff": 512}
    path = tmp_path_factory.mktemp("late") / "model.gguf"
    yield write_synthetic(path, "v2-lite", **sizes, dense_ff=512)
    path.unlink()


def scores(path, **options):
    with LLM(path, **SMALL | options) as llm:
        return llm.generate("Once upon a time", SCORED).logprobs


@pytest.mark.parametrize("case", ["folder", "quantized", "adapter", "mxfp4", "draft"])
def test_each_kind_of_model_is_the_same_from_disk(case, monkeypatch):
    name = "gpt-oss" if case == "mxfp4" else "qwen3moe"
    folder = tiny_model(name).folder
    options = {
        "quantized": lambda: {"quantize": "q8_0", "tensor_parallel": 2},
        "adapter": lambda: {"lora": tiny_adapter(name).folder},
        "draft": lambda: {"model_draft": folder},
    }.get(case, dict)()
    whole = scores(folder, **options)
    hold_only(monkeypatch, 0)
    assert scores(folder, **options) == whole


def test_a_split_gguf_is_the_same_from_disk(monkeypatch, tmp_path):
    sizes = {"layers": 3, "hidden": 256, "heads": 2, "vocab": 512, "experts": 8, "dense_ff": 256}
    whole = write_synthetic(tmp_path / "whole.gguf", "v2-lite", "q8_0", **sizes, expert_ff=64)
    GgufContents.read(whole).write(tmp_path / "m.gguf", split_max_tensors=5)
    expected = scores(first := min(tmp_path.glob("m-*")))
    hold_only(monkeypatch, 0)
    assert scores(first) == expected


def test_a_head_drafts_for_a_model_on_disk(monkeypatch):
    head = tiny_head("glm4moe")

    def reply():
        with closing(
            Loader(model=head.folder, speculate="mtp", **SMALL).responder().engine
        ) as engine:
            return complete(engine, head.tokens[:9], 12)[0], engine.backend.describe()

    whole, _ = reply()
    hold_only(monkeypatch, 0)
    tokens, description = reply()
    assert tokens == whole and "on disk" in description


def test_a_file_that_goes_fails_requests_until_it_is_back(monkeypatch, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3moe").folder, tmp_path / "model")
    weights, body = folder / "model.safetensors", asking(COMPLETIONS, limit=4, temperature=0)
    never_idle(monkeypatch)
    responder = Loader(model=folder, **SMALL).responder()
    with closing(responder.engine), server_thread() as client:
        client.service.open(responder)
        loading = {"stage": "Loading experts", "percent": 0}
        assert client.fetch("/health").json == {"status": "ok", "loading": loading}
        weights.rename(aside := tmp_path / "aside")
        failed = client.fetch(COMPLETIONS, body)
        assert failed.status == 500 and "model.safetensors: the file was removed" in failed.text
        aside.rename(weights)
        text = client.fetch(COMPLETIONS, body).json["choices"][0]["text"]
    with LLM(folder, **SMALL) as llm:
        assert text == llm.generate(body["prompt"], Sampling(temperature=0, max_tokens=4)).text


def test_a_file_that_is_cut_short_gives_an_error(monkeypatch, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3moe").folder, tmp_path / "model")
    never_idle(monkeypatch)
    with LLM(folder, **SMALL) as llm:
        os.truncate(folder / "model.safetensors", 4096)
        with pytest.raises(ModelError, match="the file was changed"):
            llm.generate("Hi", SCORED)


def test_a_server_keeps_within_its_memory_and_gives_the_same_scores(model, tmp_path):
    limit, log = 320 * MIB, tmp_path / "log"
    flags = ["-m", model, "-t", 2, "-c", 512, "--device", "cpu", "--deterministic"]
    prompt = list(range(300, 800))
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    with server_process(log, *flags, "--memory", limit / 2**30) as client:
        found = client.fetch(COMPLETIONS, body).json["choices"][0]["logprobs"]["token_logprobs"]
        wait_until(lambda: "Memory is full of experts" in log.read_text())
        assert client.fetch("/health").json == {"status": "ok"}
        with open(f"/proc/{client.process.pid}/status") as status:  # noqa: PTH123
            peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(PATIENCE) == 0
    assert 0.7 * limit < peak < 1.03 * limit
    assert re.search(r"\d+% of the experts on disk \(at .* GB/s, .* tokens/s", log.read_text())
    responder = Loader(model=model, **SMALL | {"context": 512}).responder()
    with closing(responder.engine), server_thread() as client:
        client.service.open(responder)
        whole = client.fetch(COMPLETIONS, body).json["choices"][0]["logprobs"]
    assert found == whole["token_logprobs"]


def test_a_program_may_end_in_the_middle_of_the_load(model):
    program = (
        "import sys, time, runtime; llm = runtime.LLM(sys.argv[1], device='cpu', context=256)\n"
        "while not llm._responder.engine.backend.load_state().done: time.sleep(0.001)\n"
        "raise KeyboardInterrupt"
    )
    ended = subprocess.run([sys.executable, "-c", program, model], capture_output=True, text=True)
    assert ended.returncode == -signal.SIGINT and ended.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
def test_what_cannot_run_within_the_limit_is_refused(model, device):
    with pytest.raises(ModelError, match=r"on disk, but 0 MiB is available within --memory 0\.01"):
        LLM(model, memory=0.01, device=device)


@pytest.mark.parametrize("memory", [0, -1, float("nan"), float("inf"), "8", True])
def test_a_limit_must_be_a_size(memory):
    with pytest.raises(ValueError, match="memory must be a number of GiB above 0"):
        LLM("unused", memory=memory)
