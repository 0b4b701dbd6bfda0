"""Layers that keep only a window. The scripted back end checks every window that a step sees."""

import random
from contextlib import closing

import pytest

from runtime.backends.common.pools import plan_pools
from runtime.engine import Engine
from runtime.engine.cache.disk import DiskCache
from runtime.engine.speculation.draft_model import DraftModel
from runtime.engine.speculation.lookup import Lookup
from runtime.engine.speculation.speculator import Speculator
from support.engine_jobs import FreeRows, check_traffic, complete, finish, submit
from support.scripted_backend import ScriptedBackend, continuation, often_copying


def like_gpt_oss():
    """Its pools at 131,072 tokens, with pages and windows an eighth as long."""
    _, window = plan_pools({128: 1}, 131072, 2048, 16)
    return ScriptedBackend(context=131072 // 8, chunk=256, windows=[(16, window.pages)])


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def ask(engine, prompt, count=2):
    """Checks the reply, and gives it with the number of prompt tokens that were computed."""
    reply, update = complete(engine, prompt, count)
    assert reply == continuation(engine.backend.script, prompt, count)
    return reply, len(prompt) - update.cached_tokens


def test_the_usual_ways_back_into_a_text_survive_a_long_unrelated_one():
    engine, prompt = Engine(like_gpt_oss()), text(5003, 0)
    reply, _ = ask(engine, prompt, 200)
    ask(engine, text(6000, 1))
    assert ask(engine, [*prompt, *reply, 1, 2])[1] == 3  # the next turn
    assert ask(engine, [*prompt[:-3], 1, 2])[1] == 2  # the same, with its reasoning dropped
    assert ask(engine, prompt)[1] == 1  # a regenerated reply


@pytest.mark.parametrize("tail", [20, 100, 700, 3000, 9000])
def test_an_edit_computes_little_more_than_the_changed_tail(tail):
    engine, prompt = Engine(like_gpt_oss()), text(12001, 0)
    ask(engine, prompt)
    assert ask(engine, prompt[:-tail] + text(tail, 1))[1] <= 1.25 * tail + 8


def test_a_place_where_texts_part_is_kept_once_it_is_known():
    engine, start = Engine(like_gpt_oss()), text(1003, 0)
    computed = [ask(engine, start + text(3000, seed))[1] for seed in range(1, 5)]
    assert 3000 <= computed[1] < 3500 and computed[2:] == [3000, 3000]


def test_many_short_requests_do_not_cost_a_long_text_its_windows():
    engine, prompt = Engine(like_gpt_oss()), text(8001, 0)
    ask(engine, prompt)
    for seed in range(1, 200):
        ask(engine, text(20, seed))
    assert ask(engine, [*prompt, 1])[1] == 1


def test_only_as_many_run_as_a_window_pool_holds():
    backend = ScriptedBackend(windows=[(9, 2 + 2 * 3)])
    engine = Engine(backend)
    for job in [submit(engine, [i], 30) for i in range(5)]:
        finish(engine, job)
    assert max(len(batch.past) for batch in backend.batches) == 2


def with_disk(backend, folder, **options):
    return Engine(backend, disk=DiskCache(backend, "model", folder, 1 << 30), **options)


def computed_after_a_restart(folder, prompt):
    with closing(with_disk(ScriptedBackend(context=1024, windows=[(17, 14)]), folder)) as engine:
        return ask(engine, prompt)[1]


def test_the_disk_keeps_few_windows_and_goes_on_from_them(tmp_path):
    prompt = text(803, 0)
    assert [computed_after_a_restart(tmp_path, prompt) for _ in range(2)] == [803, 3]
    assert 100 < len(list(tmp_path.iterdir())) <= 100 + 14
    assert computed_after_a_restart(tmp_path, prompt[:700]) < 200


@pytest.mark.parametrize("age", [0, 1, 60, -4, -1])
def test_a_damaged_entry_leaves_no_sequence_without_its_window(tmp_path, age):
    prompt = text(803, 0)
    computed_after_a_restart(tmp_path, prompt)
    entries = sorted(tmp_path.iterdir(), key=lambda path: (-path.stat().st_mtime_ns, path.name))
    entries[age].write_bytes(b"damaged")
    assert computed_after_a_restart(tmp_path, prompt) > 3
    assert computed_after_a_restart(tmp_path, prompt) == 3


@pytest.mark.parametrize("seed", range(36))
def test_any_traffic_sees_whole_windows_and_leaks_no_page(seed, tmp_path):
    draw = random.Random(seed)

    def scripted(sequences):
        size, chunk = draw.choice([1, 3, 4]), draw.choice([2, 5, 16])
        windows = [
            (window, -(-chunk // size) + sequences * (-(-(window - 1) // size) + 2))
            for window in draw.sample([1, 2, 4, 5, 11], draw.randint(1, 2))
        ]
        sizes = {"context": 90, "page_size": size, "chunk": chunk, "windows": windows}
        return ScriptedBackend(often_copying, vocab_size=3, **sizes)

    backend = scripted(draw.randint(1, 4))
    drafter = [None, Lookup(), DraftModel(scripted(1), 3)][seed % 3]
    options = {"speculator": drafter and Speculator(drafter, FreeRows())}
    engine = with_disk(backend, tmp_path, **options) if seed % 2 else Engine(backend, **options)
    with closing(engine):
        check_traffic(engine, draw, [[1]], 6, most_new=15, reply_length=18)
