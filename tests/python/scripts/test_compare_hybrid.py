"""The turns of a llama-bench that stays loaded, played by a script."""

import sys
import time
from contextlib import closing

import pytest

BENCH = """
import pathlib, sys, time
for test, nanoseconds in enumerate([1, 1, 10**12, 1]):
    time.sleep(0.2)
    pathlib.Path(sys.argv[1]).write_text(str(test))
    print(f'"samples_ns": [ {nanoseconds} ],\\n"samples_ts": [ {test}, {test}.5 ]', flush=True)
time.sleep(0.2)
sys.exit("out of memory")
"""


def test_a_peer_runs_only_in_its_turns_and_loses_no_time_to_a_stop(
    tmp_path, monkeypatch, pytestconfig
):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "scripts")
    from compare.lib.process import EngineError
    from compare.lib.scenario import Scenario
    from compare.lib.turns import LlamaBench

    decode, prefill, latest = Scenario("decode", 0), Scenario("prefill", 512), tmp_path / "latest"
    with closing(LlamaBench("peer", "", [sys.executable, "-c", BENCH, str(latest)], {})) as peer:
        peer.tests = [None, decode, decode, decode, prefill]
        peer.load()
        time.sleep(0.5)
        assert latest.read_text() == "0"
        assert [peer.take_turn(decode) for _ in range(3)] == [(1.5, None), (3.5, None), None]
        with pytest.raises(EngineError, match="out of memory"):
            peer.take_turn(prefill)
