import itertools

import pytest

from runtime import _native
from runtime.backends.common.hardware import isa_name
from runtime.machine import read_machine
from support.machine_tree import write_machine


@pytest.fixture
def each_tier(monkeypatch):
    """Iterating selects every instruction set in turn."""

    def select():
        for kernels in _native.available_kernels():
            monkeypatch.setenv("RUNTIME_ISA", kernels.name)
            assert isa_name() == kernels.name
            yield kernels.name

    return select


@pytest.fixture
def machine_with(tmp_path):
    """Takes `write_machine`'s arguments."""
    roots = (tmp_path / str(number) for number in itertools.count())
    return lambda cores, **layout: read_machine(write_machine(next(roots), cores, **layout))
