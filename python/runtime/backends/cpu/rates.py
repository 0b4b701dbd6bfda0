"""What a forecast needs to know of a machine, and how it is measured on this one."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from statistics import harmonic_mean, median

import numpy as np

from runtime import _native
from runtime._native import Encoding, RowSet
from runtime.backends.common.formats import FORMATS, codebook_of
from runtime.backends.common.hardware import node_of, start_pool
from runtime.backends.common.slices import PANEL
from runtime.graph import Graph
from runtime.machine import Machine, Team

_STREAMED_BYTES = 2 << 30  # well past any cache
_COLUMNS, _MULTIPLIED_ROWS = 2048, 64
TASK_SECONDS = 0.3e-6  # assumed: about three misses of the cache in a row


@dataclass(frozen=True)
class Rates:
    """cpp/program/forecast.h describes each."""

    core_bandwidth: float
    team_bandwidth: float
    cache_bandwidth: float
    remote_bandwidth: float
    int8_macs: float
    int16_macs: float
    float_macs: float
    task_seconds: float
    barrier_seconds: float
    meeting_seconds: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.3g}" for name, value in asdict(self).items())


class Product:
    """A linear layer that can be timed again and again, on any one team."""

    def __init__(
        self, kernels: _native.Kernels, node: int, type_name: str, outputs: int, rows: int
    ) -> None:
        self._arena = arena = _native.Arena(node)
        wanted = sorted({Encoding.F32, kernels.input_of(FORMATS[type_name])})
        x = _native.Activations(kernels, arena, rows, _COLUMNS, RowSet.TOKENS, wanted)
        y = _native.Activations(kernels, arena, rows, outputs, RowSet.TOKENS, [Encoding.F32])
        weight = filled_matrix(arena, type_name, 1, outputs, _COLUMNS)
        self._phase, self._rows = _native.Phase([[_native.Linear(x, weight, [], y)]]), rows

    def seconds(self, pool: _native.Pool, repeats: int = 5) -> float:
        program, zeros = _native.Program(pool, [self._arena], [self._phase]), [0] * self._rows
        tokens, offsets, past, pages, none = (
            np.array(numbers, np.int32) for numbers in (zeros, [0, self._rows], [0], [zeros], [])
        )
        times = []
        for _ in range(repeats):
            program.run(tokens, offsets, past, pages, none, 0)
            times += program.take_phase_seconds()
        return median(times)


class Stream(Product):
    """One row by so many bytes of weights that reading them is the work."""

    def __init__(self, kernels: _native.Kernels, node: int, type_name: str, nbytes: int) -> None:
        panel = FORMATS[type_name].packed_bytes(1, PANEL, _COLUMNS, 0)
        super().__init__(kernels, node, type_name, nbytes // panel * PANEL, 1)
        self._nbytes = nbytes

    def bandwidth(self, pool: _native.Pool, repeats: int = 5) -> float:
        return self._nbytes / self.seconds(pool, repeats)


def commonest_type(graph: Graph) -> str:
    """By the bytes that a token reads."""
    read = Counter[str]()
    for weight, share in graph.weights_per_token():
        read[weight.type] += int(weight.nbytes * share)
    return max(read, key=read.__getitem__)


def streamed_bytes(machine: Machine, teams: list[Team]) -> int:
    """For each team to read in a measurement."""
    return min(_STREAMED_BYTES, max(16 << 20, machine.available_memory // (4 * len(teams))))


def measure_rates(
    machine: Machine, teams: list[Team], kernels: _native.Kernels, type_name: str
) -> Rates:
    """With the real kernels on weights of this type. It takes a few seconds."""
    size = streamed_bytes(machine, teams)
    pool = start_pool(machine, teams)
    barrier, meeting = _native.measure_barriers(pool)
    remote = _remote_bandwidth(pool, kernels, teams, size // 2)

    # Cores may slow down when all of them multiply, so arithmetic is timed on a whole team.
    def macs(name: str) -> float:
        outputs = 1024 * len(teams[0].workers)
        product = Product(kernels, node_of(teams[0]), name, outputs, _MULTIPLIED_ROWS)
        return 1024 * _COLUMNS * _MULTIPLIED_ROWS / product.seconds(start_pool(machine, teams[:1]))

    def bandwidth(team: Team, nbytes: int) -> float:
        stream = Stream(kernels, node_of(team), type_name, nbytes)
        return stream.bandwidth(start_pool(machine, [team]))

    core = bandwidth(replace(teams[0], workers=teams[0].workers[:1]), size // 2)
    local = bandwidth(teams[0], size)
    floats = macs("F32")
    return Rates(
        core_bandwidth=core,
        team_bandwidth=local,
        cache_bandwidth=2 * core,  # assumed
        remote_bandwidth=remote or local,
        int8_macs=macs(type_name),
        int16_macs=2 * floats,  # by the count of instructions
        float_macs=floats,
        task_seconds=TASK_SECONDS,
        barrier_seconds=barrier,
        meeting_seconds=meeting if len(teams) > 1 else 0,
    )


def filled_matrix(
    arena: _native.Arena, type_name: str, count: int, rows: int, columns: int
) -> _native.Matrix:
    """Of one byte throughout, which makes every type's scales small and normal numbers."""
    format, codebook = FORMATS[type_name], codebook_of(type_name)
    matrix = _native.Matrix(arena, format, count, rows, columns, 0, codebook)
    _native.packed_view(matrix)[:] = 0x2C
    return matrix


def _remote_bandwidth(
    pool: _native.Pool, kernels: _native.Kernels, teams: list[Team], nbytes: int
) -> float | None:
    """Each team reads every other node in turn."""
    nodes = [node_of(team) for team in teams]
    if len(set(nodes)) == 1:
        return None
    turned = (nodes[step:] + nodes[:step] for step in range(1, len(nodes)))
    rates = (_native.measure_read_rate(pool, kernels, order, nbytes) for order in turned)
    return harmonic_mean(rates) / len(teams)
