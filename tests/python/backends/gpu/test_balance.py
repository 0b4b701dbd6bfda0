"""The share of experts to stream, on a simulated link and CPU."""

import pytest

from runtime.backends.gpu.experts.balance import Balance

LAYER = 400e6  # bytes


def step(balance, rows, link, cpu, pause, layers=24):
    """Seconds, given a layer's times. The link is at most two layers ahead, as with a real ring."""
    balance.begin(rows)
    shares = [balance.share(LAYER)] * 2
    now, was_late, arrived, freed = 0, False, 0, [0, 0]
    for layer in range(layers):
        share, posted = shares[layer], now + pause
        arrived = max(arrived, freed[layer]) + share * link
        answered = posted + (1 - share) * cpu
        shares.append(balance.share(LAYER))
        if share < 1:
            balance.note_answer((1 - share) * LAYER, (1 - share) * cpu)
            balance.note_copy(share * LAYER, share * link)
            if layer:
                balance.note_pause(None if was_late else pause)
        freed.append(max(arrived, posted))
        now, was_late = max(answered, arrived), arrived > answered
    return now


def best(link, cpu, pause, layers=24):
    return layers * max(pause, link * min(1, (cpu + pause) / (cpu + link)))


@pytest.mark.parametrize("times", [(8e-3, 16e-3, 5e-4), (33e-3, 4e-3, 5e-4), (16e-3, 9e-3, 6e-3)])
def test_the_second_step_keeps_both_busy(times):
    balance = Balance()
    step(balance, 256, *times)
    assert step(balance, 256, *times) < 1.06 * best(*times)


def test_a_share_of_all_is_not_kept_once_its_cause_has_passed():
    balance, deep, shallow = Balance(), (8e-3, 16e-3, 20e-3), (8e-3, 16e-3, 5e-4)
    step(balance, 512, *deep)
    assert balance.share(LAYER) == 1
    seconds = [step(balance, 512, *shallow) for _ in range(3)]
    assert seconds[-1] < 1.06 * best(*shallow) < 24 * 8e-3


def test_a_stall_in_one_layer_changes_nothing():
    balance = Balance()
    step(balance, 512, 8e-3, 16e-3, 5e-4)
    before = balance.share(LAYER)
    balance.note_pause(3.0)
    balance.note_answer(LAYER, 3.0)
    assert balance.share(LAYER) == pytest.approx(before, abs=0.02)
