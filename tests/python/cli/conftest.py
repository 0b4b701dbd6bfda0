import sys
from types import SimpleNamespace

import pytest

from runtime.backends import devices
from runtime.backends.cpu import forecast, limits, rates
from runtime.cli import doctor
from runtime.cli.common import run


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command's `main` in this process, as its entry point would."""

    def call(main, *flags):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, flags)])
        with pytest.raises(SystemExit) as ended:
            run(main)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return call


@pytest.fixture
def known_limits(monkeypatch):
    """Stands in for the measurement, which takes seconds, on a machine without a GPU."""
    monkeypatch.setattr(devices, "_has_gpu", lambda: False)
    known = limits.Limits(bytes_per_second=20e9, ops_per_second=1e14)
    for module in (limits, doctor):
        monkeypatch.setattr(module, "measure_limits", lambda *options: known)
    speeds = rates.Rates(1e10, 2e10, 2e10, 2e10, 1e11, 1e11, 1e11, 1e-7, 1e-6, 0)
    monkeypatch.setattr(forecast, "measure_rates", lambda *machine: speeds)
    return known
