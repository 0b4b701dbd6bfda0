"""A back end that says what a test tells it to, and checks how it is driven.

Its cache holds token ids, and a script sees only what is read back through the page table, so a
page that is wrongly shared, copied or evicted changes the answer. Each window pool must show the
same tokens, at the same positions, as far as its window reaches.
"""

import threading
import zlib
from copy import deepcopy
from dataclasses import astuple

import numpy as np

from runtime.graph.backend import Pool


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

    def __init__(
        self, script=None, *, vocab_size=1000, chunk=16, context=256, page_size=8, windows=()
    ):
        """Each of `windows` is a window and its pool's pages."""
        self.script = script or checksum_script(vocab_size)
        self.vocab_size = vocab_size
        self.chunk = chunk
        self.context = context
        self.page_size = page_size
        self.pools = [Pool(0, -(-context // page_size)), *(Pool(*pair) for pair in windows)]
        self.state_count = 0
        self.page_bytes = [8 * page_size] * len(self.pools)
        self.numerics = "scripted"
        self.batches = []
        self.threads = set()  # every thread that has taken a step
        self.before_step = lambda batch: None
        self.closed = False
        self._caches = [np.full((pool.pages, page_size), -1) for pool in self.pools]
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
        rows = []  # for each row, its sequence and its position
        for sequence, past in enumerate(batch.past):
            count = batch.offsets[sequence + 1] - batch.offsets[sequence]
            assert count > 0 and past + count <= self.context
            rows += [(sequence, past + i) for i in range(count)]
        self._write(batch, 0, rows, batch.tokens)
        texts = [self.read_back(batch, 0, sequence) for sequence in range(len(batch.past))]
        for number, pool in enumerate(self.pools[1:], 1):
            # As in a real cache, a token's row depends on all that came before it.
            stamps = [np.cumsum((text + 1) * np.arange(1, len(text) + 1)) for text in texts]
            self._write(batch, number, rows, [stamps[sequence][at] for sequence, at in rows])
            for sequence, past in enumerate(batch.past):
                seen = slice(max(0, past - pool.window + 1), None)
                assert (self.read_back(batch, number, sequence) == stamps[sequence])[seen].all()

        logits = np.zeros((len(batch.outputs), self.vocab_size), np.float32)
        for output, row in zip(logits, batch.outputs, strict=True):
            sequence, at = rows[row]
            history = texts[sequence][: at + 1]
            said = self.script(history.tolist())
            if isinstance(said, int):
                output[said] = 50  # certain at any ordinary temperature
            else:
                output[:] = said
        return logits

    def _write(self, batch, pool, rows, values):
        size, tables = self.page_size, batch.tables(pool)
        slots = [(tables[sequence, at // size], at % size) for sequence, at in rows]
        assert len(set(slots)) == len(slots), "two rows write one cache slot"
        for slot, value in zip(slots, values, strict=True):
            self._caches[pool][slot] = value

    def read_back(self, batch, pool, sequence):
        length = batch.past[sequence] + batch.offsets[sequence + 1] - batch.offsets[sequence]
        return self._caches[pool][batch.tables(pool)[sequence]].ravel()[:length]

    def copy_page(self, source, target, pool=0):
        assert source != target and not self._busy.locked()
        self._caches[pool][target] = self._caches[pool][source]

    def read_page(self, page, out, pool=0):
        out[:] = self._caches[pool][page].view(np.uint8)

    def write_page(self, page, data, pool=0):
        assert not self._busy.locked()
        self._caches[pool][page] = data.view(np.int64)

    def describe(self):
        return f"scripted, context {self.context}"

    def close(self):
        assert not self._busy.locked()
        self.closed = True


class RecurrentBackend(ScriptedBackend):
    """A state is the text that led to it, which must be what the sequence's pages hold."""

    max_drafted = 3

    def __init__(self, script=None, state_count=32, **options):
        super().__init__(script, **options)
        self.state_count = state_count
        # A slot has the text's length without its guesses, its length with them, and the text.
        self._caches.append(np.full((state_count, 2 + self.context), -1))
        self.page_bytes.append(self._caches[-1][0].nbytes)

    def _step(self, batch):
        logits, states = super()._step(batch), self._caches[-1]
        for index, (source, target) in enumerate(batch.states):
            assert (batch.states == target).any(axis=1).sum() == 1, "a written slot is shared"
            past, text = batch.past[index], self.read_back(batch, 0, index)
            least, most, *held = states[source]
            assert past == 0 or (least <= past <= most and held[:past] == text[:past].tolist())
            assert batch.drafted[index] <= self.max_drafted
            states[target, : 2 + len(text)] = len(text) - batch.drafted[index], len(text), *text
        return logits


def often_copying(history):
    """A script of three tokens, whose guesses by lookup are often right."""
    slip = checksum_script(3)(history)
    return history[-5] if len(history) > 5 and len(history) % 7 else slip
