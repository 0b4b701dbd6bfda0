"""The choice of a kernel for each weight, and proof that oneDNN runs when it is chosen."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import support
from runtime import _native
from runtime.backends.common.formats import FORMATS
from runtime.backends.common.hardware import isa_name
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import dispatch
from runtime.backends.cpu.plan import MemoryPlan
from runtime.cli import doctor
from support.backend_runs import BYTE_NOISE, FLOAT_NOISE
from support.onednn_run import PlainBlocks
from support.random_graphs import Blocks, ending_in
from support.tiny_models import tiny_model

needs_onednn = pytest.mark.skipif(
    not _native.OneDnnMatmul.handles(FORMATS["F32"]), reason="needs oneDNN and AVX-512"
)
needs_vnni = pytest.mark.skipif(isa_name() not in ("avx512", "amx"), reason="needs VNNI")


@pytest.fixture(autouse=True)
def no_remembered_trials():
    forget = dispatch._by_trial.cache_clear  # a test may replace the function
    yield
    forget()


def choices(graph):
    plan = MemoryPlan(graph, BackendOptions(threads=1))
    return dispatch.describe_linears(dispatch.choose_linears(plan.kernels, plan.spec))


def head_alone(type_name, rows=640):
    blocks = Blocks(type_name) if type_name == "Q8_0" else PlainBlocks(type_name)
    return ending_in(blocks.embed(64, vocabulary=700), blocks.matrix(rows, 64))


def run(type_name, *flags, **environment):
    """What `support.onednn_run` reports, the calls that oneDNN logged, and the warnings."""
    if _native.uses_tiles(_native.select_kernels(""), FORMATS[type_name]):
        pytest.skip("AMX comes before oneDNN")
    result = subprocess.run(
        [sys.executable, "-m", "support.onednn_run", type_name, *flags],
        cwd=Path(support.__file__).parents[1],
        env=os.environ | {"DNNL_VERBOSE": "1", "OMP_NUM_THREADS": "4"} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    _, log, report = result.stdout.split("=====\n")
    return json.loads(report), log.count(",exec,cpu,"), result.stderr


@pytest.mark.skipif(not os.environ.get("EXPECT_ONEDNN"), reason="oneDNN is optional here")
def test_the_build_found_onednn():
    assert _native.onednn_version()


@needs_onednn
@pytest.mark.parametrize(
    ("type_name", "tolerance"),
    [("F32", FLOAT_NOISE), ("BF16", 2**-7), pytest.param("W8A8", BYTE_NOISE, marks=needs_vnni)],
)
def test_onednn_runs_on_our_threads_and_matches_float64(type_name, tolerance):
    report, calls, warnings = run(type_name, OMP_PROC_BIND="true")
    assert [line.split(": ")[1] for line in report["choices"] if type_name in line] == ["oneDNN"]
    assert calls > 0 or type_name == "W8A8"  # oneDNN 2 does not log its int8 GEMM; see below
    assert not warnings
    assert report["error"] < tolerance
    assert report["same as our kernels"]
    assert report["threads added"] == 1  # the second worker
    assert report["affinity kept"]
    assert report["OpenMP's limit"] == 4


@needs_onednn
def test_declined_shapes_warn_once_and_fall_back():
    report, calls, warnings = run("F32", DNNL_MAX_CPU_ISA="AVX2")
    assert report["choices"] == ["F32 linears (8): vector kernels (oneDNN declined)"]
    assert calls == 0 and warnings.count("warning: oneDNN") == 1
    assert report["error"] < FLOAT_NOISE


@needs_onednn
def test_sums_that_saturate_are_refused():
    report, _, _ = run("W8A8", DNNL_MAX_CPU_ISA="AVX2")
    assert "W8A8 linears (7): vector kernels (oneDNN's sums differ)" in report["choices"]
    assert report["same as our kernels"]


@needs_onednn
def test_the_int8_sums_in_the_logits_are_onednn_s_own():
    """Held to AVX2 its sums saturate, which ours never do, so wrong logits are its signature."""
    report, _, _ = run("W8A8", "untried", DNNL_MAX_CPU_ISA="AVX2")
    assert "W8A8 linears (7): oneDNN" in report["choices"]
    assert report["error"] > 10 * BYTE_NOISE


@needs_onednn
@pytest.mark.parametrize(("speedup", "chosen"), [(0.8, False), (1.1, False), (1.5, True)])
def test_onednn_must_be_clearly_faster(speedup, chosen, monkeypatch):
    dispatch._by_trial.cache_clear()
    monkeypatch.setattr(_native.OneDnnMatmul, "speedup", lambda _: speedup)
    assert (choices(head_alone("F32")) == ["F32 linears (1): oneDNN"]) == chosen


def test_no_trial_for_block_types_routers_embeddings_or_a_capped_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "_by_trial", lambda *_: pytest.fail("a trial began"))
    assert len(choices(head_alone("Q8_0"))) == 1
    assert choices(head_alone("F32", rows=384)) == ["F32 linears (1): vector kernels"]
    monkeypatch.setenv("RUNTIME_ISA", "scalar")
    assert choices(head_alone("F32")) == ["F32 linears (1): vector kernels"]


@pytest.mark.parametrize("type_name", ["Q8_0", "BF16", "W8A8"])
def test_amx_comes_first(type_name, monkeypatch):
    tiers = {kernels.name: kernels for kernels in _native.available_kernels()}
    if "amx-model" not in tiers:
        pytest.skip("the model of AMX needs AVX-512")
    monkeypatch.setattr(_native, "select_kernels", lambda _: tiers["amx-model"])
    assert choices(head_alone(type_name)) == [f"{type_name} linears (1): AMX tiles"]


@needs_onednn
def test_onednn_refuses_a_weight_of_another_width():
    kernels, arena, f32 = _native.select_kernels(""), _native.Arena(-1), FORMATS["F32"]
    weight = _native.Matrix(arena, f32, 1, 64, 64, 0, None)
    _native.OneDnnMatmul(kernels, f32, 128).take_over(weight)
    rows = _native.Activations(kernels, arena, 1, 64, _native.RowSet.TOKENS, [_native.Encoding.F32])
    with pytest.raises(ValueError, match="another type, width"):
        _native.Linear(rows, weight, [], rows)


def test_doctor_shows_the_build_and_the_choice(monkeypatch, capsys):
    flags = ["-m", str(tiny_model("v3").folder), "-t", "1", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["doctor", *flags])
    doctor.main()
    out = capsys.readouterr().out
    assert f"oneDNN: {_native.onednn_version() or 'not in this build'}\n" in out
    assert "F32 linears (" in out
