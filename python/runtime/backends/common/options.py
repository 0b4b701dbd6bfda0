"""Where and how a graph is to run."""

import math
import re
from dataclasses import dataclass, replace

from runtime.backends.common.readers import promised_bytes
from runtime.graph import Graph
from runtime.graph.backend import MAX_SEQUENCES
from runtime.machine import Machine, read_machine

DEVICES = "auto, cpu, cuda, cuda:N, a list such as cuda:0,cuda:1, or hybrid-cpu"
_DEVICE = r"auto|cpu|hybrid-cpu(,hybrid-cpu)*|cuda|cuda:[0-9]{1,3}(, ?cuda:[0-9]{1,3})*"
KV_TYPES = ("f16", "q8_0")
MAX_CONTEXT = 1 << 28
_MAXIMA = {
    "threads": math.inf,
    "tensor_parallel": 64,
    "context": MAX_CONTEXT,
    "max_model_len": MAX_CONTEXT,
    "max_sequences": math.inf,
    "chunk": 1 << 16,
}


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """None leaves a choice to the plan. Raises ValueError for what no machine could take."""

    device: str = "auto"
    memory: float | None = None  # GiB, for the whole process
    experts_late: bool = False  # ready before the host has loaded them
    reserve: int = 0  # bytes of host memory for what runs beside the model
    gpu_memory: float | None = None  # GiB, on each card
    gpu_reserve: int = 0  # bytes of that which the last card keeps for an MTP head
    threads: int | None = None
    tensor_parallel: int | None = None
    context: int | None = None  # tokens in the cache, which all sequences share
    max_model_len: int | None = None  # tokens in one sequence, in place of the model's own limit
    max_sequences: int = MAX_SEQUENCES  # that run at once
    chunk: int | None = None
    kv_type: str = "f16"
    deterministic: bool = False
    disk_cache: float = 0  # GiB; with none, the experts' counts are not kept either
    machine: Machine | None = None  # by default, all of this one

    def __post_init__(self) -> None:
        name = self.device
        if not (isinstance(name, str) and re.fullmatch(_DEVICE, name)):
            raise ValueError(f"device must be {DEVICES}, not {name!r}")
        for name, size in (("memory", self.memory), ("gpu_memory", self.gpu_memory)):
            is_number = isinstance(size, int | float) and not isinstance(size, bool)
            if size is not None and not (is_number and 0 < size < 2**30):
                raise ValueError(f"{name} must be a number of GiB above 0, not {size!r}")
        for name, most in _MAXIMA.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                bounds = ", 1 or more" if most == math.inf else f" from 1 to {most}"
                raise ValueError(f"{name} must be a whole number{bounds}, not {value!r}")
        if self.kv_type not in KV_TYPES:
            raise ValueError(f"kv_type must be {' or '.join(KV_TYPES)}, not {self.kv_type!r}")
        if not isinstance(self.deterministic, bool):
            raise ValueError(f"deterministic must be True or False, not {self.deterministic!r}")

    def usable_machine(self) -> Machine:
        return self.machine or self.limited(read_machine())

    def limited(self, machine: Machine) -> Machine:
        """With only the memory that the limit, the reserve and earlier models' loads leave."""
        if self.memory:
            machine = machine.within(int(self.memory * 2**30))
        left = machine.available_memory - self.reserve - promised_bytes()
        return replace(machine, available_memory=max(0, left))

    def sequence_limit(self, graph: Graph) -> int:
        return self.max_model_len or min(graph.context_length, MAX_CONTEXT)

    @property
    def asked_capacity(self) -> int | None:
        """Tokens that the cache must hold, or the plan is refused."""
        return self.context or self.max_model_len
