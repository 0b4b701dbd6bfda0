import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from runtime.backends.common import options
from runtime.backends.common.hardware import isa_name
from runtime.cli.doctor import describe_machine, find_gpus, main
from runtime.loader import Loader
from runtime.machine import read_machine
from support.machine_tree import write_machine
from support.on_disk import hold_only
from support.synthetic import write_header
from support.tiny_deepseek41 import write_folder
from support.tiny_models import tiny_model


def test_it_measures_this_machine_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "runtime.doctor", "-t", "1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    facts = dict(line.split(": ") for line in result.stdout.splitlines())
    assert facts["instruction set"] == isa_name()
    assert float(facts["memory bandwidth"].removesuffix(" GB/s")) > 0
    assert "numpy" in result.stderr and "torch" not in result.stderr


def test_a_model_gets_its_plan_even_when_it_does_not_fit(command, known_limits, monkeypatch):
    small = replace(read_machine(), available_memory=2**30)
    monkeypatch.setattr(options, "read_machine", lambda: small)
    flags = ("-m", tiny_model("v3").folder, "-c")
    fits, too_long = (
        command(main, *flags, 300),
        command(main, *flags, 2**24),
    )
    assert fits.status == 0
    assert all(text in fits.out for text in ("deepseek2", "context 300", "decode: up to"))
    assert float(fits.out.split("predicted decode: ")[1].split()[0]) > 0
    assert too_long.status == 1
    assert f"cache of {2**24} tokens" in too_long.out and "is available" in too_long.err
    assert "bandwidth" in fits.out and "bandwidth" not in too_long.out


def test_tables_are_said_to_stay_on_disk(command, known_limits, tmp_path):
    out = command(main, "-m", write_folder(tmp_path / "v41", packed=True, draft=True)).out
    assert "lookup tables: 23,296 parameters stay in the model's file" in out
    assert "a token reads 12 rows" in out and "DSpark head: " in out


def test_offline_the_hub_is_not_asked(command, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNTIME_CACHE_DIR", str(tmp_path))
    assert "offline" in command(main, "-hf", "nobody/nothing", "--offline").err


def test_a_draft_that_is_not_at_hand_is_named(command, known_limits, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    flags = ("-m", tiny_model("llama").folder, "--offline", "-md")
    missing = command(main, *flags, tmp_path / "draft.gguf")
    assert missing.status == 1 and "draft.gguf: no such file" in missing.err
    assert "not counted" in command(main, *flags, "nobody/nothing").out


def test_each_node_is_listed(tmp_path):
    write_machine(tmp_path, cores=[2, 3], free=[4, 8])
    lines = list(describe_machine(read_machine(tmp_path)))
    assert lines[0] == "usable threads: 5"
    assert lines[2:] == [
        "NUMA nodes: 2",
        "  node 0: 2 cores, 4.0 GiB",
        "  node 1: 3 cores, 8.0 GiB",
    ]


def test_gpus_are_found_from_the_drivers_files(tmp_path):
    assert list(find_gpus(tmp_path)) == []
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidiactl"):
        (tmp_path / "dev" / name).touch()
    assert list(find_gpus(tmp_path)) == ["NVIDIA"]
    folder = tmp_path / "proc/driver/nvidia/gpus/0000:01:00.0"
    folder.mkdir(parents=True)
    (folder / "information").write_text("Model: \t\t NVIDIA H200\nIRQ: 16\n")
    assert list(find_gpus(tmp_path)) == ["NVIDIA H200"]


def test_it_says_what_stays_on_disk_and_how_fast_that_is(command, known_limits, monkeypatch):
    hold_only(monkeypatch, 0)
    result = command(main, "-m", tiny_model("qwen3moe").folder)
    assert re.search(r"\d+% of the experts on disk \(at .* GB/s, about .* tokens/s", result.out)
    assert result.status == 0 and "predicted decode" not in result.out


@pytest.mark.parametrize("drafter", ["head", "model"])
def test_the_share_on_disk_is_that_of_a_load(drafter, command, known_limits, monkeypatch, tmp_path):
    sizes = {"hidden": 512, "heads": 2, "vocab": 320, "dense_ff": 64, "experts": 16}
    path = write_header(tmp_path / "m.gguf", "v2-lite", layers=16, **sizes, mtp=drafter == "head")
    draft = None
    if drafter == "model":
        draft = write_header(tmp_path / "draft.gguf", "v2-lite", layers=2, **sizes)
    small = replace(read_machine(), available_memory=240 << 20)
    monkeypatch.setattr(options, "read_machine", lambda: small)
    flags = ["-m", path, "-t", 1, "-c", 256, "--device", "cpu", *["-md", draft] * bool(draft)]
    [told] = re.findall(r"\d+% of the experts on disk", command(main, *flags).out)
    loader = Loader(model=path, model_draft=draft, threads=1, context=256, device="cpu")
    with closing(loader.responder().engine) as engine:
        assert told in engine.backend.describe() and (draft or engine._head)
