"""Whatever reaches the native module raises or runs; a crash here ends the test run."""

import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import support
from runtime import _native
from runtime.backends.common.formats import FORMATS
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.slices import Slice, padded
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.assembly import assemble
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.cpu.spec import Buffer, CachePages, Call
from support.backend_runs import batch_of, integers
from support.random_graphs import Blocks
from support.waiting import wait_until

GRAPH = Blocks("Q8_0").model()
OPTIONS = {"threads": 1, "context": 192, "chunk": 32}
GOOD = batch_of(([1, 2, 3], 0, [2, -1]), (range(20), 50, [1, 0]))
ARRAYS = {name: array for name, array in asdict(GOOD).items() if array is not None}
EDGES = st.sampled_from([-(2**31), -1, 0, 1, 31, 32, 33, 64, 150, 2**16, 2**30, 2**31 - 1])
NUMBERS = EDGES | st.integers(-2, 70)

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(GRAPH, BackendOptions(**OPTIONS))


def assert_still_works(backend):
    batch = batch_of((range(9), 0, [0]))
    np.testing.assert_array_equal(
        backend.step(batch), CpuBackend(GRAPH, BackendOptions(**OPTIONS)).step(batch)
    )


@pytest.mark.parametrize(
    ("field", "values", "problem"),
    [
        ("tokens", [150] * 23, "token id"),
        ("tokens", [-1] * 23, "token id"),
        ("tokens", [1] * 22, "offsets"),
        ("tokens", [[1] * 23], "dimensions"),
        ("offsets", [1, 3, 23], "offsets"),
        ("offsets", [0, 0, 23], "needs a token"),
        ("offsets", [0, 40, 23], "needs a token"),
        ("offsets", [0, 23], "offset"),
        ("offsets", [], "offset"),
        ("past", [0, -1], "past length"),
        ("past", [0, 2**31 - 1], "past length"),
        ("past", [0, 109], "shorter than its sequence"),
        ("past", [0], "page table"),
        ("pages", [[2, 0], [1, 3]], "page is out of range"),
        ("pages", [[2, 0], [-1, 0]], "page is out of range"),
        ("pages", [[], []], "shorter than its sequence"),
        ("pages", [2, 0, 1, 0], "dimensions"),
        ("outputs", [23], "output row"),
        ("outputs", [-1], "output row"),
        ("outputs", [0] * 33, "chunk size"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(backend, field, values, problem):
    with pytest.raises(ValueError, match=problem):
        backend.step(replace(GOOD, **{field: integers(values)}))
    assert_still_works(backend)


def test_a_batch_past_the_chunk_is_refused(backend):
    with pytest.raises(ValueError, match="chunk size"):
        backend.step(batch_of((range(33), 0, [0])))


@pytest.mark.parametrize("field", ARRAYS)
def test_other_types_are_refused_and_never_truncated(backend, field):
    good = getattr(GOOD, field)
    for bad in (None, "text", good + 0.5, good.astype(np.int64) + 2**32, good.astype(object)):
        with pytest.raises(TypeError):
            backend.step(replace(GOOD, **{field: bad}))


def test_strided_arrays_are_read_as_they_appear(backend):
    strided = {name: array.repeat(2, -1)[..., ::2] for name, array in ARRAYS.items()}
    np.testing.assert_array_equal(backend.step(replace(GOOD, **strided)), backend.step(GOOD))


@seeded
@given(st.lists(st.tuples(st.sampled_from(list(ARRAYS)), st.integers(0, 22), NUMBERS)))
def test_a_damaged_batch_runs_or_is_refused(backend, damage):
    arrays = asdict(GOOD)
    for field, index, value in damage:
        arrays[field].flat[index % arrays[field].size] = value
    with suppress(ValueError):
        assert np.isfinite(backend.step(replace(GOOD, **arrays))).all()


@pytest.mark.parametrize("pages", [(0, 3), (3, 0), (-1, 0), (0, -1)])
def test_copying_a_page_outside_the_cache_is_refused(backend, pages):
    with pytest.raises(ValueError, match="page is out of range"):
        backend.copy_page(*pages)


def calls_in(argument):
    if isinstance(argument, Call) and argument.make.__module__ == _native.__name__:
        yield argument
    if isinstance(argument, Call | list):
        for inner in argument.arguments if isinstance(argument, Call) else argument:
            yield from calls_in(inner)


@pytest.fixture(scope="module")
def wiring():
    """A plan, and each place where it passes an argument to a native constructor."""
    plan = MemoryPlan(GRAPH, BackendOptions(**OPTIONS))
    tasks = [task.call for phase in plan.spec.phases for task in phase]
    return plan, [(call, i) for call in calls_in(tasks) for i in range(len(call.arguments))]


def run_rewired(plan, call, index, value):
    original = call.arguments
    call.arguments = (*original[:index], value, *original[index + 1 :])
    try:
        program, *_ = assemble(plan, GRAPH, None)
    finally:
        call.arguments = original
    return program.run(*ARRAYS.values(), padded(GRAPH.vocab_size))


def test_none_is_refused_wherever_an_op_needs_an_argument(wiring):
    plan, places = wiring
    optional = {(_native.Combine, 1), (_native.HeadPart, 4), (_native.Term, 2)}
    optional |= {(_native.AttentionExtras, 2), (_native.AttentionExtras, 4)}
    optional |= {(_native.Experts, 8), (_native.LinearTerm, 2), (_native.DeltaSplit, 0)}
    for call, index in {(call.make, index): (call, index) for call, index in places}.values():
        if (call.make, index) not in optional and not isinstance(call.arguments[index], bool):
            with pytest.raises((TypeError, ValueError)):
                run_rewired(plan, call, index, None)


@seeded
@given(data=st.data())
def test_a_miswired_program_runs_or_is_refused(wiring, data):
    plan, places = wiring
    kind = data.draw(st.sampled_from([int, Buffer, Slice, CachePages]))
    alike = [(call, index) for call, index in places if type(call.arguments[index]) is kind]
    others = st.sampled_from([call.arguments[index] for call, index in alike])
    place, value = data.draw(st.tuples(st.sampled_from(alike), NUMBERS if kind is int else others))
    with suppress(ValueError):
        assert run_rewired(plan, *place, value).shape == (23, padded(GRAPH.vocab_size))


@seeded
@given(
    shape=st.tuples(*[st.integers(1, 40)] * 2),
    corner=st.tuples(NUMBERS, NUMBERS),
)
def test_only_rows_inside_a_matrix_are_packed(shape, corner):
    matrix = _native.Matrix(_native.Arena(-1), FORMATS["Q4_K"], 33, 70, 256, 0, None)
    (count, rows), (first_matrix, first_row) = shape, corner
    inside = 0 <= first_matrix <= 33 - count and 0 <= first_row <= 70 - rows
    whole_panels = first_row % 16 == 0 and (rows % 16 == 0 or first_row + rows == 70)
    with nullcontext() if inside and whole_panels else pytest.raises(ValueError):
        _native.pack(matrix, *corner, np.ones((*shape, 144), "B"))


def test_bad_weights_and_memory_are_refused():
    arena, pool, kernels = (
        _native.Arena(-1),
        _native.Pool([[[]]], False),
        _native.select_kernels(""),
    )
    matrix = _native.Matrix(arena, FORMATS["Q8_0"], 1, 16, 32, 0, None)
    rows = np.zeros((1, 16, 68), np.uint8)
    tokens, floats = _native.RowSet.TOKENS, [_native.Encoding.F32]
    attempts = [
        (_native.pack, matrix, 0, 0, source)
        for source in (rows, rows[..., ::2], rows[0, :, :34], rows[..., :34].astype(float), None)
    ] + [
        (_native.pack, None, 0, 0, rows[..., :34]),
        (_native.Slots, None, 1, 64),
        (_native.Slots, arena, 0, 64),
        (_native.Slots(arena, 2, 576).matrix, 64, FORMATS["Q8_0"], 1, 16, 32, 0, None),
        (_native.move_to_slot, [matrix], 0, 0),
        (_native.move_to_slot, [None], 0, 0),
        (_native.LateExperts, None, None),
        (_native.Matrix, None, FORMATS["Q8_0"], 1, 16, 32, 0, None),
        (_native.Matrix, arena, None, 1, 16, 32, 0, None),
        (_native.Matrix, arena, FORMATS["IQ2_S"], 1, 16, 256, 0, None),
        (_native.Matrix, arena, FORMATS["F32"], 2**14, 2**24, 2**20, 0, None),
        (_native.Codebook, integers(range(65)), integers([])),
        (_native.decode, FORMATS["Q6_0"], 32, None, np.zeros((1, 25), np.uint8)),
        (_native.decode, FORMATS["IQ4_K"], 256, None, np.zeros((1, 144), np.uint8)),
        (_native.deinterleave, np.zeros((3, 8), np.uint8), 4, 0, 8, np.zeros((0, 4), np.uint32)),
        (_native.deinterleave, np.zeros((4, 8), np.uint8), 4, 0, 8, np.full((1, 4), 8, np.uint32)),
        (_native.Codebook, integers(range(16)), integers(range(2049))),
        (_native.Activations, kernels, None, 1, 1, tokens, floats),
        (_native.Activations, kernels, arena, 0, 1, tokens, floats),
        (_native.Activations, kernels, arena, 1, 1, tokens, [7]),
        (_native.Cache, None, _native.CacheType.F16, 1, 1, 32),
        (_native.Cache, arena, _native.CacheType.F16, 1, 1, 33),
        (_native.Cache, arena, _native.CacheType.F32, 2**24, 2**12, 2**14),
        (_native.Program, None, [arena], []),
        (_native.Program, pool, [None], []),
        (_native.Program, pool, [arena], [None]),
        (_native.Program, pool, [arena], [_native.Phase([[None]])]),
        (_native.Program, pool, [arena], [_native.Phase([[], []])]),
        (_native.Program, pool, [arena], [_native.Phase([[]], 2)]),
    ]
    for function, *arguments in attempts:
        with pytest.raises((TypeError, ValueError, MemoryError)):
            function(*arguments)


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


def test_a_closed_model_refuses_work_and_keeps_no_threads():
    backend = CpuBackend(GRAPH, BackendOptions(**OPTIONS | {"threads": 3}))
    logits = backend.step(GOOD)
    copy, threads = logits.copy(), thread_count()
    backend.close()
    backend.close()
    wait_until(lambda: thread_count() <= threads - 2)
    with pytest.raises(ValueError, match="closed"):
        backend.step(GOOD)
    with pytest.raises(ValueError, match="closed"):
        backend.copy_page(0, 1)
    np.testing.assert_array_equal(logits, copy)


FORK = """
import os, pytest
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from support.backend_runs import feed
from support.random_graphs import Blocks

graph = Blocks().model()
inherited = CpuBackend(graph, BackendOptions(threads=8))
expected = feed(inherited, [1, 2]).tolist()
if os.fork() == 0:
    with pytest.raises(ValueError, match="fork"):
        feed(inherited, [1, 2])
    {in_the_child}
    os._exit(feed(CpuBackend(graph, BackendOptions(threads=2)), [1, 2]).tolist() != expected)
assert os.wait()[1] == 0
assert feed(inherited, [1, 2]).tolist() == expected
"""


@pytest.mark.parametrize(
    "in_the_child",
    [
        "inherited.close()",
        "own = CpuBackend(graph, BackendOptions(threads=3)); inherited.close(); own.close()",
    ],
    ids=["closed first", "closed after loading another"],
)
def test_a_forked_child_must_load_its_own_model(in_the_child):
    result = subprocess.run(
        [sys.executable, "-c", FORK.format(in_the_child=in_the_child)],
        cwd=Path(support.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
