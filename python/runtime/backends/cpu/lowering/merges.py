"""Divides among the teams the rows of the tasks that merge their partial sums.

Such a task has a twin on every team, with the same results. In a long step each twin makes only
its share of the rows. What the next merge alone reads, such as the residual, stays divided; the
rest is gathered in a phase of its own, which a short step skips.
"""

from collections import defaultdict
from collections.abc import Iterator

from runtime import _native
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, Task


def divide_merges(spec: CpuProgramSpec, teams: int) -> None:
    merges = [(i, twins) for i, phase in enumerate(spec.phases) for twins in _twins(phase, teams)]
    divided = {task: _rows(task.writes[0]) for _, twins in merges for task in twins}
    needed_whole = set(spec.ports.read)
    for task in (task for phase in spec.phases for task in phase):
        needed_whole.update(
            m for m in task.memory if isinstance(m, Buffer) and divided.get(task) != _rows(m)
        )
    gathers: dict[int, list[Task]] = defaultdict(list)
    for phase, twins in merges:
        for copies in map(list, zip(*(task.writes for task in twins), strict=True)):
            if needed_whole.intersection(copies):
                gathers[phase] += _gather(copies)
        _share_rows(twins)
    spec.insert_after(gathers)


def _rows(buffer: Buffer) -> tuple[_native.RowSet, int]:
    """Equal for those that are divided alike."""
    return buffer.row_set, buffer.lookback


def _twins(phase: list[Task], teams: int) -> Iterator[list[Task]]:
    alike: dict[object, list[Task]] = defaultdict(list)
    for task in phase:
        is_merge = task.call.make in (_native.Combine, _native.Streams) and task.reads_other_teams
        if is_merge and all(buffer.replica_of for buffer in task.writes):
            alike[task.call.make, *((b.replica_of, b.width) for b in task.writes)].append(task)
    for twins in alike.values():
        twins.sort(key=lambda task: task.team)
        if [task.team for task in twins] == list(range(teams)):
            yield twins


def _gather(copies: list[Buffer]) -> list[Task]:
    encodings = set().union(*(copy.encodings for copy in copies))
    for copy in copies:
        copy.encodings = encodings
    return [
        Task(
            "gather",
            copy.team,
            Call(_native.Gather, copies, copy.team),
            [*copies],
            [copy],
            lookback=copy.lookback,
        )
        for copy in copies
    ]


def _share_rows(twins: list[Task]) -> None:
    # Of a few rows, teams take turns at the strips of a hyper-connection's matrix.
    partials = [
        argument.arguments[2]
        for task in twins
        for argument in task.call.arguments
        if isinstance(argument, Call) and argument.make is _native.HyperWeigher
    ]
    for task in twins:
        task.call.arguments += (Call(_native.RowShare, task.team, len(twins)),)
        if partials:
            task.call.arguments += (partials,)
            task.memory.extend(partials)
