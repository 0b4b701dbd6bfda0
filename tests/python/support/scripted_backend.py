"""A back end that says what a test tells it to, and checks how it is driven.

Its cache holds token ids, and a script sees only what is read back through the page table, so a
page that is wrongly shared, copied or evicted changes the answer.
"""

import threading
import zlib
from copy import deepcopy
from dataclasses import astuple

import numpy as np


def checksum_script(vocab_size):
    """Each next token depends on the whole history."""
    return lambda history: zlib.crc32(np.array(history, np.int32).tobytes()) % vocab_size


def continuation(script, prompt, count):
    """What greedy decoding must give, worked out with no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(script(tokens))
    return tokens[len(prompt) :]


class ScriptedBackend:
    """`script(history)` gives the next token id or a whole row of logits."""

    def __init__(self, script=None, *, vocab_size=1000, chunk=16, context=256, page_size=8):
        self.script = script or checksum_script(vocab_size)
        self.vocab_size = vocab_size
        self.chunk = chunk
        self.context = context
        self.page_size = page_size
        self.page_count = -(-context // page_size)
        self.state_count = 0
        self.page_bytes = 8 * page_size
        self.numerics = "scripted"
        self.batches = []
        self.threads = set()  # every thread that has taken a step
        self.before_step = lambda batch: None
        self.closed = False
        self._cache = np.full((self.page_count, page_size), -1)
        self._busy = threading.Lock()

    @property
    def computed(self):
        """Tokens computed so far."""
        return sum(len(batch.tokens) for batch in self.batches)

    def step(self, batch):
        assert not self.closed
        assert self._busy.acquire(blocking=False), "calls overlap"
        try:
            self.threads.add(threading.current_thread())
            self.before_step(batch)
            self.batches.append(deepcopy(batch))
            return self._step(batch)
        finally:
            self._busy.release()

    def _step(self, batch):
        assert 0 < len(batch.tokens) <= self.chunk
        assert all(array is None or array.dtype == np.int32 for array in astuple(batch))
        rows = []  # for each row, its sequence's pages and its position
        for sequence, past in enumerate(batch.past):
            count = batch.offsets[sequence + 1] - batch.offsets[sequence]
            assert count > 0 and past + count <= self.context
            rows += [(batch.pages[sequence], past + i) for i in range(count)]
        slots = [(pages[at // self.page_size], at % self.page_size) for pages, at in rows]
        assert len(set(slots)) == len(slots), "two rows write one cache slot"
        for slot, token in zip(slots, batch.tokens, strict=True):
            self._cache[slot] = token

        logits = np.zeros((len(batch.outputs), self.vocab_size), np.float32)
        for output, row in zip(logits, batch.outputs, strict=True):
            pages, at = rows[row]
            history = self._cache[pages[: at // self.page_size + 1]].ravel()[: at + 1]
            said = self.script(history.tolist())
            if isinstance(said, int):
                output[said] = 50  # certain at any ordinary temperature
            else:
                output[:] = said
        return logits

    def copy_page(self, source, target):
        assert source != target and not self._busy.locked()
        self._cache[target] = self._cache[source]

    def read_page(self, page, out):
        out[:] = self._cache[page].view(np.uint8)

    def write_page(self, page, data):
        assert not self._busy.locked()
        self._cache[page] = data.view(np.int64)

    def describe(self):
        return f"scripted, context {self.context}"

    def close(self):
        assert not self._busy.locked()
        self.closed = True
