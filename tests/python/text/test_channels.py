"""gpt-oss's replies, and conversations in its own template."""

import json

import pytest

from runtime.text import ReplyParser
from support.text_models import (
    CALLS,
    TOOLS,
    USER,
    allows,
    calling,
    parse,
    parse_pieces,
    real_template,
)

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm. STOP{NEXT}"
FINAL = "<|channel|>final<|message|>"
BODY = '{"code": "<|end|>", "seats": 2}'
CALL = "<|channel|>commentary to=functions.book <|constrain|>json<|message|>"


@pytest.fixture
def model(llama_cpp_dir):
    return real_template(llama_cpp_dir, "openai-gpt-oss-120b")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes. ST", ("Hm. STOP", "Yes. ST", [])),
        (f"{FINAL}a STOP b{NEXT}{THOUGHT}", ("", "a ", [])),
        (THOUGHT * 2 + FINAL, ("Hm. STOP\n\nHm. STOP", "", [])),
        (THOUGHT + CALL + BODY, ("Hm. STOP", "", [("book", BODY)])),
        (
            " to=functions.get-time<|channel|>commentary json<|message|>{}",
            ("", "", [("get-time", "{}")]),
        ),
        (f"<|channel|>commentary<|message|>Soon.{NEXT}{CALL}{{}}", ("", "Soon.", [("book", "{}")])),
        (f"<|channel|>commentary<|message|>Soon.{NEXT}{FINAL}Now.", ("", "Soon.\n\nNow.", [])),
        ("today, no channel", ("", "today, no channel", [])),
    ],
)
def test_replies_split_alike_whole_and_letter_by_letter(model, text, expected):
    for pieces in ([text], list(text)):
        assert parse_pieces(model, pieces, tools=TOOLS, stops=["STOP"]) == expected


def test_a_header_that_the_limit_cut_off_is_no_text(model):
    assert parse_pieces(model, [f"{THOUGHT}<|channel|>fin"], cut_off=True) == ("Hm. STOP", "", [])


def test_without_tools_a_call_is_text(model):
    assert parse_pieces(model, [CALL + "{}"]) == ("", "{}", [])


def test_reads_back_what_the_template_renders(model):
    prompt = model.template.encode([USER], tools=TOOLS)
    call, answer = calling(CALLS[:1])[0], {"role": "assistant", "content": "Done."}
    for turn, text, calls in ((call, "", CALLS[:1]), (answer, "Done.", [])):
        turns = [USER, turn | {"reasoning_content": "Think."}]
        whole = model.template.encode(turns, tools=TOOLS, add_generation_prompt=False)
        parser = ReplyParser(model.tokenizer, model.template, prompt, TOOLS)
        reasoning, said, found = parse(parser, whole[len(prompt) :])
        assert (reasoning, said, [(n, json.loads(a)) for n, a in found]) == ("Think.", text, calls)


def test_a_continued_answer_has_no_header(model):
    turns = [USER, {"role": "assistant", "content": "Send it"}]
    prompt = model.template.encode(turns, continue_last=True)
    parser = ReplyParser(model.tokenizer, model.template, prompt)
    assert parse(parser, model.tokenizer.encode(" to=me")) == ("", " to=me", [])


def test_what_the_template_would_refuse_is_rendered(model):
    turn, *results = calling(CALLS, "On it.")
    typed = {"role": "assistant", "content": "<|channel|>analysis<|message|>"}
    turns = [USER, typed, USER, turn | {"reasoning_content": "Think."}, *results]
    tokens = model.template.encode(turns, tools=[{"name": "book"}, {"name": "get-time"}])
    text = model.tokenizer.decode(tokens)
    assert text.count("Think.\n\nOn it.") == 1 and text.count("<|call|>") == 2
    assert tokens.count(model.encoder.token_to_id("<|channel|>")) == text.count("<|channel|>") - 1


def test_constraints_hold_the_final_channel_and_calls(model):
    prompt = "<|start|>assistant"
    for lead in ("", THOUGHT):
        assert allows(model, f"{lead}{FINAL}yes", prompt, regex="yes|no")
        assert not allows(model, f"{lead}{FINAL}maybe", prompt, regex="yes|no")
        assert not allows(model, f"{lead}yes", prompt, regex="yes|no")
        call = CALL + '{"code": "7", "seats": 2}'
        assert allows(model, lead + call, prompt, tools=TOOLS, force=True)
        assert not allows(model, lead + call * 2, prompt, tools=TOOLS, force=True)
        assert not allows(model, f"{lead}{FINAL}yes", prompt, tools=TOOLS, force=True)
