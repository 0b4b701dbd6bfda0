"""The prefix caches under layers that skip rows. The back end checks each row that is read."""

import random
from contextlib import closing

import numpy as np
import pytest

from runtime.engine import Engine
from runtime.engine.cache.disk import DiskCache
from runtime.engine.speculation.draft_model import DraftModel
from runtime.engine.speculation.lookup import Lookup
from runtime.engine.speculation.speculator import Speculator
from support.engine_jobs import FreeRows, check_traffic, complete
from support.scripted_backend import ScriptedBackend, continuation, often_copying


class SkippingBackend(ScriptedBackend):
    """Its window pool also has `layers` upper ones. A page notes which of them hold each row."""

    def __init__(self, script=None, *, window, pages, layers, **sizes):
        super().__init__(script, windows=[(window, pages, layers * (window - 1))], **sizes)
        self._reaches = (window - 1) * np.arange(layers)  # of each one's queries, from the top
        self._held = np.zeros((pages, self.page_size, layers), bool)
        self.page_bytes[1] += self._held[0].nbytes
        self.top_rows = 0  # that the top layer has cached

    def _step(self, batch):
        behind, size = self.pools[1].window - 1, self.page_size
        for index, (past, table) in enumerate(zip(batch.past, batch.tables(1), strict=True)):
            first_read = 0 if batch.first_read is None else batch.first_read[index]
            start, stop = batch.offsets[index : index + 2]
            assert all(past + r - start >= first_read for r in batch.outputs if start <= r < stop)
            for at in range(past, past + stop - start):
                self._held[table[at // size], at % size] = first_read - at <= self._reaches + behind
                self.top_rows += first_read - at <= behind
                seen = np.arange(max(0, at - behind), at)
                attending = first_read - at <= self._reaches
                assert self._held[table[seen // size], seen % size][:, attending].all()
        return super()._step(batch)

    def copy_page(self, source, target, pool=0):
        super().copy_page(source, target, pool)
        if pool:
            self._held[target] = self._held[source]

    def read_page(self, page, out, pool=0):
        super().read_page(page, out[: self.page_bytes[0]], pool)
        if pool:
            out[self.page_bytes[0] :] = self._held[page].ravel()

    def write_page(self, page, data, pool=0):
        super().write_page(page, data[: self.page_bytes[0]], pool)
        if pool:
            self._held[page].flat = data[self.page_bytes[0] :]


LOOKBACK = 5 * 16


def roomy(folder=None):
    backend = SkippingBackend(window=17, pages=256, layers=5, context=2048, chunk=64)
    return closing(Engine(backend, disk=folder and DiskCache(backend, "model", folder, 1 << 30)))


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def computed(engine, prompt, **options):
    reply, update = complete(engine, prompt, 2, **options)
    assert reply == continuation(engine.backend.script, prompt, 2)
    return len(prompt) - update.cached_tokens


def test_the_top_layer_caches_one_window_of_a_prompt_unless_all_of_it_is_read():
    with roomy() as engine:
        computed(engine, text(400))
        assert engine.backend.top_rows == 17 + 1
        computed(engine, text(400, 1), on_prompt_logits=lambda *_: None)
        assert engine.backend.top_rows == 18 + 401


def test_a_text_that_ends_no_sooner_lacks_nothing():
    with roomy() as engine:
        computed(engine, prompt := text(403))
        assert computed(engine, prompt) == 1
        assert computed(engine, [*prompt[:-3], *text(3, 1)]) == 3
        assert computed(engine, [*prompt[:200], *text(300, 2)]) == 300


def test_a_text_that_ends_sooner_computes_the_lookback_once():
    with roomy() as engine:
        computed(engine, (start := text(304)) + text(200, 1))
        assert LOOKBACK < computed(engine, start + text(20, 2)) <= 20 + LOOKBACK + 8
        assert [computed(engine, start + text(n, n)) for n in (3, 9, 30)] == [3, 9, 30]


def test_a_prompt_within_one_window_lacks_nothing():
    with roomy() as engine:
        computed(engine, prompt := text(17))
        assert computed(engine, prompt[:10]) == 1


def test_the_disk_knows_what_its_pages_lack_and_takes_fuller_ones(tmp_path):
    prompt, counts = text(403), []
    for length in (403, 403, 305, 305, 403):
        with roomy(tmp_path) as engine:
            counts.append(computed(engine, prompt[:length]))
    assert counts == [403, 3, 1 + LOOKBACK, 1, 3]


@pytest.mark.parametrize("seed", range(48))
def test_no_traffic_reads_a_row_that_was_skipped(seed, tmp_path):
    draw = random.Random(seed)

    def scripted():
        size, chunk, window = (draw.choice(x) for x in ([1, 3, 4], [2, 5, 16], [2, 4, 5, 11]))
        small = -(-chunk // size) + draw.randint(1, 4) * (-(-(window - 1) // size) + 2)
        pool = {"window": window, "pages": draw.choice([small, 90]), "layers": draw.randint(1, 4)}
        return dict(vocab_size=3, context=90, page_size=size, chunk=chunk, **pool)

    sizes, texts = scripted(), [[1]]
    for _ in range(1 + seed % 2):  # with a disk, again after a restart
        backend, draft = (SkippingBackend(often_copying, **x) for x in (sizes, scripted()))
        drafter = [None, Lookup(), DraftModel(draft, 3)][seed % 3]
        disk = DiskCache(backend, "model", tmp_path, 1 << 30) if seed % 2 else None
        engine = Engine(backend, speculator=drafter and Speculator(drafter, FreeRows()), disk=disk)
        with closing(engine):
            check_traffic(engine, draw, texts, 4, most_new=25, reply_length=9)
