"""The reply parser, in every style of call, on any arguments and on any text."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.text.styles import CALL_STYLES, CHANNEL_CALL, CHANNELS, THINKING_STYLES
from runtime.text.templates.template import Opening
from support.properties import examples
from support.text_models import CALLS, TOOLS, parse_pieces

each_style = pytest.mark.parametrize("style", [*CALL_STYLES, CHANNEL_CALL], ids=lambda s: s.name)

TEXT = st.text(st.sampled_from('<>/"\\{}[]`,: \n0é') | st.characters(codec="utf-8"), max_size=8)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXT
OBJECTS = st.dictionaries(TEXT, LEAVES | st.lists(LEAVES, max_size=2), max_size=2)
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"code": TEXT, "seats": st.integers(), "window": st.booleans(), "extra": OBJECTS}
)


def parsed(style, text, piece):
    thinking = CHANNELS if style is CHANNEL_CALL else THINKING_STYLES[1]
    template = SimpleNamespace(
        call_style=style, thinking=thinking, opening=lambda prompt: Opening.AT_START
    )
    pieces = [text[start : start + piece] for start in range(0, len(text), piece)]
    return parse_pieces(SimpleNamespace(template=template), pieces, tools=TOOLS)


@each_style
@examples(10)
@given(arguments=st.lists(ARGUMENTS, min_size=1, max_size=2), piece=st.integers(1, 9))
def test_any_arguments_are_read_back(style, arguments, piece):
    calls = [("book", given) for given in arguments][: 1 if style is CHANNEL_CALL else None]
    reasoning, answer, found = parsed(style, style.write(calls), piece)
    assert (reasoning, answer) == ("", "")
    assert [(name, json.loads(text)) for name, text in found] == calls


@each_style
@examples(10)
@given(data=st.data(), piece=st.integers(1, 9))
def test_damaged_calls_give_valid_text_however_they_arrive(style, data, piece):
    text = style.write(CALLS)
    words = ["<think>", "</think>", "<|end|>", "\\ud800", "[" * 1100, "9" * 5000, *style.triggers]
    splices = st.tuples(st.integers(0, len(text)), st.integers(0, 9), TEXT | st.sampled_from(words))
    for place, removed, new in data.draw(st.lists(splices, min_size=1, max_size=3)):
        text = text[:place] + new + text[place + removed :]
    whole = parsed(style, text, len(text))
    json.dumps(whole, ensure_ascii=False).encode()
    assert parsed(style, text, piece) == whole
