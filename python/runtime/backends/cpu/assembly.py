"""Allocates what a plan describes and builds its native program."""

import logging
from typing import Any

from runtime import _native
from runtime.backends.common.late.supply import LateExperts
from runtime.backends.common.pools import pool_number
from runtime.backends.common.readers import Readers
from runtime.backends.common.slices import Slice
from runtime.backends.common.store import WeightStore
from runtime.backends.common.tuning import tune
from runtime.backends.cpu.channel_scales import Prober, set_channel_scales
from runtime.backends.cpu.dispatch import choose_linears
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.cpu.ports import OpenPorts
from runtime.backends.cpu.routers import halve_routers
from runtime.backends.cpu.spec import Buffer, CachePages, Call, States, Task, Vector
from runtime.graph import Graph
from runtime.progress import Progress


class Assembly:
    """The plan's native ops, on memory that nothing has touched yet."""

    def __init__(
        self,
        plan: MemoryPlan,
        arenas: list[_native.Arena],
        matrices: dict[Slice, _native.Matrix],
        late: LateExperts | None = None,
    ) -> None:
        self._late, self._shards = late, {shard.call: shard for shard in plan.spec.experts}
        self._plan, self._arenas, self.matrices = plan, arenas, matrices
        pools = plan.pools
        numbers = {cache: pool_number(pools, cache.window) for cache in plan.spec.caches}
        self.caches = {
            cache: _native.Cache(
                arenas[cache.team],
                cache.stored_as(plan.cache_type),
                pools[number].pages,
                cache.heads,
                cache.width,
                pool=number,
                period=cache.period,
            )
            for cache, number in numbers.items()
        }
        self._activations = {
            owner: _native.Activations(
                plan.kernels,
                arenas[owner.team],
                owner.capacity(plan.chunk, plan.capacity, len(plan.teams[owner.team].workers)),
                owner.width,
                owner.row_set,
                sorted(owner.encodings),
            )
            for owner in dict.fromkeys(plan.buffer_owners.values())
        }
        self.recurrent: list[_native.RecurrentOp] = []
        self.expansions: dict[_native.ExpandedKeys, Any] = {}
        self._tiers = {lookback: tier for tier, lookback in enumerate(plan.spec.tiers())}
        self.phases = list(map(self.phase, plan.spec.phases, plan.spec.meetings(len(arenas))))

    def real(self, argument: Any) -> Any:
        match argument:
            case Call(make=_native.ExpandedKeys):
                source = _native.ExpandedKeys(*map(self.real, argument.arguments))
                self.expansions[source] = argument.arguments[1:4]
                return source
            case Call():
                made = argument.make(*map(self.real, argument.arguments))
                if isinstance(made, _native.RecurrentOp):
                    self.recurrent.append(made)
                if self._late and (shard := self._shards.get(argument)):
                    on_outputs = shard.routes.row_set is _native.RowSet.OUTPUTS
                    rows = self.real([shard.routes, shard.inputs])
                    return self._late.wrap(made, shard.stacks, shard.phase, on_outputs, *rows)
                return made
            case list():
                return [self.real(item) for item in argument]
            case Buffer():
                return self._activations[self._plan.buffer_owners[argument]]
            case Slice():
                return self.matrices[argument]
            case CachePages():
                return self.caches[argument]
            case States():
                return _native.StateSlots(self._arenas[argument.team], self._plan.state_count)
            case Vector(weight=weight):
                return weight.floats().ravel().tolist() if weight else []
        return argument

    def phase(self, tasks: list[Task], meeting: int) -> _native.Phase:
        teams = range(len(self._arenas))
        return _native.Phase(
            [[self._op(t) for t in tasks if t.team == team] for team in teams], meeting
        )

    def _op(self, task: Task) -> _native.Op:
        op: _native.Op = self.real(task.call)
        op.tier = self._tiers.get(task.lookback, op.tier)
        return op


def assemble(
    plan: MemoryPlan, graph: Graph, progress: Progress | None, experts_late: bool = False
) -> tuple[_native.Program, Assembly, OpenPorts, LateExperts | None, Readers, str]:
    """The last is a digest of the caches' scales."""
    store = WeightStore(plan.machine, plan.teams, graph.weights)
    late = None
    if plan.slots or (experts_late and plan.expert_layers):
        late = LateExperts(store, graph, plan.expert_layers, plan.slots)
    pool, arenas = store.pool, store.arenas
    tune(pool, plan.teams, plan.total().weights)
    matrices = {part: store.matrix(part) for part in plan.spec.slices}
    for part, choice in choose_linears(plan.kernels, plan.spec).items():
        if choice.onednn:
            choice.onednn.take_over(matrices[part])
    built = Assembly(plan, arenas, matrices, late)
    program = _native.Program(pool, arenas, built.phases)
    store.load([part for part in matrices if not (late and part in late)], progress)
    halve_routers(graph, matrices)
    prober = Prober(pool, plan.kernels, matrices, graph.context_length)
    scales = set_channel_scales(prober, built.caches, built.expansions)
    _warn_if_denied(pool, arenas)
    ports = OpenPorts(plan.spec.ports, built.real)
    if late:
        late.start(experts_late, progress)
    return program, built, ports, late, store.readers, scales


def _warn_if_denied(pool: _native.Pool, arenas: list[_native.Arena]) -> None:
    denied = ["bind memory to NUMA nodes"] * any(arena.binding_denied for arena in arenas)
    denied += ["pin threads to CPUs"] * pool.pinning_denied
    if denied:
        logging.getLogger("runtime").warning(
            "warning: not allowed to %s, which may cost speed (a container needs CAP_SYS_NICE)",
            " or to ".join(denied),
        )
