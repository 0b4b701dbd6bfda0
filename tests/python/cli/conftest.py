import sys
from types import SimpleNamespace

import pytest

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
