"""This process's place in a pipeline, from the variables that `torchrun` sets."""

import os
from dataclasses import dataclass, replace

from runtime.machine import Machine


@dataclass(frozen=True)
class Ranks:
    own: int
    count: int
    on_this_host: int

    @property
    def stage(self) -> int:
        """Rank 0 takes the last layers, so that logits never cross the network."""
        return (self.own - 1) % self.count

    def share_of(self, machine: Machine) -> Machine:
        return replace(machine, available_memory=machine.available_memory // self.on_this_host)


def read_ranks() -> Ranks | None:
    """None for a process that runs alone."""
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return None
    values = [os.environ.get(name, "1") for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    if not all(map(str.isdecimal, values)):
        raise ValueError(f"RANK, WORLD_SIZE and LOCAL_WORLD_SIZE must be numbers, not {values}")
    ranks = Ranks(*map(int, values))
    if ranks.own >= ranks.count or not ranks.on_this_host:
        raise ValueError(f"RANK, WORLD_SIZE and LOCAL_WORLD_SIZE disagree: {values}")
    return ranks if ranks.count > 1 else None
