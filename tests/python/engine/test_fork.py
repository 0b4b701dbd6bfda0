"""A child that is forked while another thread generates."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import support
from support.waiting import PATIENCE

SCRIPT = """
import asyncio, os, signal, sys, threading
from runtime.engine import Engine
from support.engine_jobs import finish, submit
from support.scripted_backend import ScriptedBackend, continuation

backend, inside, go_on = ScriptedBackend(), threading.Event(), threading.Event()
engine, replies = Engine(backend), []
job = submit(engine, [1, 2, 3], 20)

def hold(batch):
    with engine._changed if sys.argv[1] == "lock" else threading.Lock():
        inside.set()
        go_on.wait()

backend.before_step = hold
thread = threading.Thread(target=lambda: replies.append(finish(engine, job)[0]))
thread.start()
inside.wait()
if os.fork() == 0:
    signal.alarm(20)
    calls = [lambda: submit(engine, [4], 1), lambda: engine.read(job), engine.stats]
    for call in [*calls, lambda: asyncio.run(engine.read_async(job))]:
        try:
            call()
        except ValueError as error:
            print(error)
    engine.cancel(job)
    engine.close()
    sys.exit()
status = os.wait()[1]
go_on.set()
thread.join()
assert status == 0 and replies == [continuation(backend.script, [1, 2, 3], 20)]
"""


@pytest.mark.parametrize("held", ["step", "lock"])
def test_the_child_gets_the_usual_error_and_the_parent_goes_on(held):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, held],
        env=os.environ | {"PYTHONPATH": str(Path(support.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == "a loaded model's threads do not survive fork()\n" * 4
