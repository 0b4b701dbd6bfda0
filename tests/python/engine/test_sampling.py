import pytest

from runtime.engine.sampling import Sampling, model_defaults, overlay


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", 10**400),
        ("temperature", "hot"),
        ("top_k", 2.5),
        ("top_k", True),
        ("top_p", 1.1),
        ("min_p", -1),
        ("repeat_penalty", 0),
        ("presence_penalty", float("nan")),
        ("frequency_penalty", 1e9),
        ("seed", 1.5),
        ("max_tokens", -1),
        ("stop", ""),
        ("stop", [1]),
        ("stop", 3),
    ],
    ids=lambda value: f"{value!r:.20}",
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        Sampling(**{name: value})


def test_the_caller_wins_over_the_model_and_the_model_over_our_defaults():
    metadata = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": -1,
        "general.sampling.top_p": 7,
        "general.sampling.penalty_repeat": 1.05,
    }
    merged = overlay(model_defaults(metadata), Sampling(temperature=0, stop="x"))
    assert (merged.temperature, merged.top_k, merged.repeat_penalty) == (0, 0, 1.05)
    assert (merged.top_p, merged.min_p, merged.stop) == (0.95, 0.05, ("x",))
    assert model_defaults(metadata).temperature == 0.6
