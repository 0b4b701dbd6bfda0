import os
import shutil
import subprocess

import pytest


@pytest.fixture
def chat(pytestconfig, tmp_path):
    """Runs scripts/chat in a checkout that has nothing set up."""
    scripts = shutil.copytree(pytestconfig.rootpath / "scripts", tmp_path / "my checkout/scripts")

    def run(**variables):
        result = subprocess.run(
            [scripts / "chat"], cwd="/", env=os.environ | variables, capture_output=True, text=True
        )
        assert (result.returncode, result.stdout) == (1, "")
        assert not (scripts.parent / ".venv").exists()
        (message,) = result.stderr.splitlines()
        return message

    return run


def test_a_missing_compiler_is_named_before_anything_is_installed(chat):
    assert "no C++ compiler (no-such-compiler)" in chat(CXX="no-such-compiler")


def test_an_old_python_is_named(chat, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.9.2\n')
    python.chmod(0o755)
    assert "3.11 or later is needed, but found Python 3.9.2" in chat(PYTHON=str(python))
