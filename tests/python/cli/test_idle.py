"""Once it has answered, a command uses under 1% of a core. A busy machine only lowers that."""

import sys
import time
from contextlib import closing
from pathlib import Path

import pexpect

from support.serving import CHAT, asking, server_process
from support.tiny_models import tiny_model
from support.waiting import PATIENCE, wait_until


def model_flags():
    return ["-m", str(tiny_model("granitemoe").folder), "-t", "2", "-c", "512", "-n", "4"]


def rests_for_a_second(pid):
    def ticks():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])  # user and system time, in hundredths of a second

    before = ticks()
    time.sleep(1)
    return ticks() == before


def test_an_idle_server(tmp_path):
    with server_process(tmp_path / "log", *model_flags()) as client:
        assert client.fetch(CHAT, asking(CHAT)).status == 200
        wait_until(lambda: rests_for_a_second(client.process.pid))
        assert client.fetch("/health").status == 200


def test_an_idle_chat():
    arguments = ["-m", "runtime.chat", *model_flags()]
    with closing(pexpect.spawn(sys.executable, arguments, timeout=PATIENCE)) as chat:
        chat.expect("/help")
        chat.send("Hi\r")
        chat.expect("tokens/s")
        wait_until(lambda: rests_for_a_second(chat.pid))
        assert chat.isalive()
