"""The native side's view of this machine: its kernels, threads and memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from runtime import _native
from runtime.machine import Machine, Team

ANY_NODE = -1

_shared_pools = ContextVar[dict[str, _native.Pool] | None]("shared_pools", default=None)


def select_kernels() -> _native.Kernels:
    return _native.select_kernels(os.environ.get("RUNTIME_ISA", "").strip().lower())


def isa_name() -> str:
    return select_kernels().name


@contextmanager
def sharing_pools() -> Iterator[None]:
    """Models that are opened within it, and take turns, run on the same threads."""
    outer = _shared_pools.get()
    token = _shared_pools.set({} if outer is None else outer)
    try:
        yield
    finally:
        _shared_pools.reset(token)


def start_pool(machine: Machine, teams: list[Team]) -> _native.Pool:
    workers, pools = [team.workers for team in teams], _shared_pools.get()
    if pools is None:
        pools = {}
    if (key := str(workers)) not in pools:
        pools[key] = _native.Pool(workers, sum(map(len, workers)) <= machine.usable_threads)
    return pools[key]


def node_of(team: Team) -> int:
    return ANY_NODE if team.node is None else team.node
