"""The native side's view of this machine: its kernels, threads and memory."""

import os

from runtime import _native
from runtime.machine import Machine, Team

ANY_NODE = -1


def select_kernels() -> _native.Kernels:
    return _native.select_kernels(os.environ.get("RUNTIME_ISA", "").strip().lower())


def isa_name() -> str:
    return select_kernels().name


def start_pool(machine: Machine, teams: list[Team]) -> _native.Pool:
    threads = sum(len(team.workers) for team in teams)
    return _native.Pool([team.workers for team in teams], threads <= machine.usable_threads)


def node_of(team: Team) -> int:
    return ANY_NODE if team.node is None else team.node
