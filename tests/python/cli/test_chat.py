import io
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from runtime.backends.common.late import lending
from runtime.backends.common.late.cache import ExpertCache
from runtime.cli.chat import main
from runtime.loader import Loader
from support.on_disk import never_idle
from support.scripted_model import THINKING, scripted_responder
from support.tiny_models import tiny_model


@pytest.fixture
def loaded(monkeypatch):
    """Each loader that was used. Its model thinks, then quotes its prompt in hexadecimal."""
    loaders = []

    def load(loader, progress, **options):
        loaders.append(loader)
        return scripted_responder(
            lambda prompt: f"<think>Hmm.</think>{prompt.encode().hex()}", template=THINKING
        )

    monkeypatch.setattr(Loader, "responder", load)
    return loaders


def quoted_prompt(result):
    assert result.status == 0, result.err
    return bytes.fromhex(result.out).decode()


def test_only_the_answer_goes_to_stdout(command, loaded):
    result = command(main, "-p", "Hi", "-sys", "Be brief.")
    assert quoted_prompt(result) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    start, reasoning, speed = result.err.splitlines()
    assert (start, reasoning) == ("scripted: scripted, context 1024", "Hmm.")
    assert speed.count("tokens/s") == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_a_pipe_gives_the_same_prompt(command, loaded, monkeypatch, tmp_path, encoding):
    data = "é\r\nb\r\n \r\n".encode(encoding)
    file = tmp_path / "mon résumé.txt"
    file.write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    expected = quoted_prompt(command(main, "-p", "é\nb"))
    assert quoted_prompt(command(main, "-f", file)) == quoted_prompt(command(main)) == expected


def test_a_c_locale_changes_nothing(command, tmp_path):
    (prompt := tmp_path / "mon résumé.txt").write_text("é 你好", encoding="utf-8")
    flags = ["-m", tiny_model("qwen3moe").folder, "-f", prompt, "-sys", "ça", "-t", "1"]
    flags += ["--temp", "0", "-n", "24", "--no-disk-cache"]
    result = subprocess.run(
        [sys.executable, "-m", "runtime.chat", *flags],
        capture_output=True,
        env=os.environ | {"LC_ALL": "C"},
        check=True,
    )
    assert not result.stdout.isascii() and result.stdout.decode() == command(main, *flags).out


def test_a_model_given_as_the_template_is_not_read_whole(command):
    result = command(main, "-p", "Hi", "--chat-template-file", "/dev/zero")
    assert result.err == "error: /dev/zero is past the limit of 16 MiB\n"


def test_the_start_up_line_names_the_instruction_set(command, monkeypatch):
    monkeypatch.setenv("RUNTIME_ISA", "scalar")
    result = command(main, "-m", tiny_model("qwen3moe").folder, "-p", "Hi", "-n", 1, "-t", 1)
    assert "scalar" in result.err.splitlines()[0]


def test_raw_skips_the_template_and_the_parser(command, loaded):
    assert command(main, "--raw", "-p", "a:").out == "<think>Hmm.</think>613a\n"


@pytest.mark.parametrize("schema", ['{"enum": [{"a": 1}]}', '\ufeff{"enum":\r\n\t[{"a": 1}]}\r'])
def test_a_schema_shapes_the_answer(command, loaded, schema):
    result = command(main, "-p", "Hi", "-s", "0", "-j", schema)
    assert json.loads(result.out) == {"a": 1}


def test_a_reply_that_is_cut_off_says_why(command, loaded):
    assert "cut off at -n" in command(main, "-p", "Hi", "-n", "1").err
    assert "the context is full" in command(main, "--raw", "-p", "z" * 1020 + ":").err


def test_a_pasted_llama_cpp_line_works(command, loaded):
    pasted = "-fa on --jinja -fmoe -mla 3 -ngl 99 --cpu-moe --no-mmap -fa"
    ours = "-c 0 -n -1 -s -1 -t 3 -ub 7 -hf a/b:Q8_0 -p Hi"
    result = command(main, *pasted.split(), *ours.split())
    assert "Hi" in quoted_prompt(result)
    assert result.err.count("note:") == 1 and "-fa, --jinja, -fmoe, -mla" in result.err
    assert loaded == [Loader(hf="a/b:Q8_0", threads=3, chunk=7, disk_cache=8)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", " "], "empty"),
        (["-f", "absent.txt"], "absent.txt"),
        (["-f", "/dev/zero"], "16 MiB"),
        (["-p", "a", "-f", "b"], "not allowed"),
        (["--raw", "-sys", "b"], "not allowed"),
        (["-p", "a", "--top-p", "2"], "top_p"),
        (["-p", "a", "-t", "two"], "whole number"),
        (["-p", "a", "-j", "{"], "not JSON"),
        (["-p", "a", "-j", __file__], "$(cat "),
        (["-p", "a", "-j", os.fsdecode(b"\xff\xfe{}")], "UTF-16"),
        (["-p", "a", "--chat-template-kwargs", "[]"], "JSON object"),
        (["-p", "a", "-fa", "model.gguf"], "model.gguf"),
        (["-p", "a", "--mirostat", "2"], "--mirostat"),
    ],
)
def test_a_mistake_gets_one_line_before_the_model_loads(command, loaded, flags, cause):
    result = command(main, *flags)
    assert result.status and not result.out and not loaded
    assert cause in result.err and result.err.count("\n") == 1


def test_a_second_run_reads_the_prompt_from_disk_unless_told_not_to(command, own_cache):
    def cached(*flags):
        model = tiny_model("qwen3moe").folder
        result = command(main, "-m", model, "--raw", "-p", "x" * 100, "-n", 2, *flags)
        return re.search(r"(\d+) cached", result.err)[1]

    assert cached("--no-disk-cache") == "0" and not list(own_cache.iterdir())
    assert [cached(), cached("--speculate", "off"), cached("--no-disk-cache")] == ["0", "64", "0"]


@pytest.fixture
def experts_loaded_by_steps(monkeypatch):
    never_idle(monkeypatch)
    return ("-m", tiny_model("qwen3moe").folder, "--device", "cpu", "--raw", "-p", "Hi", "-n", 2)


def test_a_speed_that_includes_loading_says_so(command, experts_loaded_by_steps):
    assert "slowed by loading" in command(main, *experts_loaded_by_steps).err
    dense = ("-m", tiny_model("llama").folder, *experts_loaded_by_steps[2:])
    assert "slowed by loading" not in (result := command(main, *dense)).err and not result.status


def test_ctrl_c_does_not_wait_for_a_step_to_load_its_experts(
    command, experts_loaded_by_steps, monkeypatch
):
    loads, wait = [], ExpertCache.wait

    def press_ctrl_c(*arguments):
        loads.append(arguments)
        signal.raise_signal(signal.SIGINT)
        return wait(*arguments)

    monkeypatch.setattr(lending, "MAX_LOANS", 0)
    monkeypatch.setattr(ExpertCache, "wait", press_ctrl_c)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert command(main, *experts_loaded_by_steps).status == 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(loads) == 1
