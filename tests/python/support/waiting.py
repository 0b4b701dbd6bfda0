"""Waits for what another thread or process does in its own time."""

import time

PATIENCE = 60  # seconds; only a failing test waits this long


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
