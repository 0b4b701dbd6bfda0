import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.text import Detokenizer, StopMatcher
from support.text_models import chat_model

TOKENIZER = chat_model().tokenizer


@given(st.lists(st.integers(0, TOKENIZER.vocab_size - 1)))
def test_the_stream_equals_the_whole_reply(tokens):
    detokenizer = Detokenizer(TOKENIZER)
    assert "".join([*map(detokenizer.push, tokens), detokenizer.flush()]) == TOKENIZER.decode(
        tokens
    )


def test_a_character_is_held_until_it_is_whole():
    detokenizer, tokens = Detokenizer(TOKENIZER), TOKENIZER.encode("🙂")
    assert [detokenizer.push(token) for token in tokens] == ["", "", "", "🙂"]
    assert detokenizer.push(tokens[1]) == "\ufffd"
    assert detokenizer.push(tokens[0]) == ""
    assert detokenizer.flush() == "\ufffd"


def test_a_row_past_the_vocabulary_has_no_text():
    assert Detokenizer(TOKENIZER).push(TOKENIZER.vocab_size) == ""


@pytest.mark.parametrize(
    ("pieces", "delivered", "matched"),
    [
        (["a ST", "OP b", "c"], ["a ", "", "", ""], "STOP"),
        (["a ST"], ["a ", "ST"], None),
        (["ST", "AY"], ["", "STAY", ""], None),
        (["SSTSTOP"], ["SST", ""], "STOP"),
    ],
)
def test_stop_strings(pieces, delivered, matched):
    matcher = StopMatcher(["STOP", ""])
    assert [*map(matcher.push, pieces), matcher.flush()] == delivered
    assert (matcher.matched, matcher.stopped) == (matched, matched is not None)


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5)))
def test_stops_as_if_checked_after_every_character(pieces, stops):
    expected = text = "".join(pieces)
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))]
            break
    matcher = StopMatcher(stops)
    assert "".join([*map(matcher.push, pieces), matcher.flush()]) == expected
