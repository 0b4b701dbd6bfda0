"""A program that ends while a daemon thread generates."""

import subprocess
import sys

import pytest

from support.synthetic import write_synthetic
from support.waiting import PATIENCE

SCRIPT = """
import asyncio, atexit, sys, threading, time
from runtime import LLM, Sampling
from runtime.responder import Task

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)  # as the interpreter is taken down, so that a step would end meanwhile

def last_words():
    print(len(llm.generate([4], Sampling(max_tokens=3, ignore_eos=True)).tokens))
    if sys.argv[2] == "async":
        llm.close()

def generate():
    while True:
        llm.generate([1, 2, 3], Sampling(ignore_eos=True))

async def read():
    reply = llm._responder.start(Task([1, 2, 3], Sampling(ignore_eos=True)))
    while not reply.reply.finish_reason:
        await reply.read_async()

if sys.argv[2] == "async":
    atexit.register(last_words)
llm = LLM(sys.argv[1], device="cpu", threads=1, context=4096, speculate="off")
sys.modules["slow"] = Slow()
work = (lambda: asyncio.run(read())) if sys.argv[2] == "async" else generate
threading.excepthook = lambda _: None if sys.argv[2] == "async" else print("failed")
threading.Thread(target=work, daemon=True).start()
while not llm._responder.engine.stats().steps:
    time.sleep(0.001)
sys.exit(7)
"""


@pytest.mark.parametrize(("reader", "printed"), [("blocking", ""), ("async", "3\n")])
def test_it_ends_with_its_own_status_and_exit_handlers_may_use_the_model(reader, printed, tmp_path):
    sizes = {"layers": 2, "hidden": 512, "heads": 2, "vocab": 512, "experts": 0, "dense_ff": 4096}
    model = write_synthetic(tmp_path / "m.gguf", "v2-lite", "q8_0", **sizes)
    command = [sys.executable, "-c", SCRIPT, model, reader]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stdout, ended.stderr) == (7, printed, "")
