"""No history and no tool's schema ends a conversation, in any template."""

import json
import re

import pytest

from runtime.text.messages import MAX_DEPTH, read_messages
from support.histories import SCHEMAS, random_history, schema_tools
from support.text_models import STYLED, TOOLS, USER, calling, chat_model, real_template

REPLY = {"role": "assistant", "content": "Which one?"}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,secret"}}]}
HISTORIES_EACH = 8
# What a template leaves out by design: gpt-oss takes text before a call for reasoning, and
# Nemo shows the system prompt only with a last message from the user.
LEFT_OUT = {"openai-gpt-oss-120b": "comment", "mistralai-Mistral-Nemo-Instruct-2407": "system"}


def rendered(model, messages, **options):
    return model.tokenizer.decode(model.template.encode(messages, **options))


def takes_a_question(model):
    try:
        return USER["content"] in rendered(model, [USER])
    except ValueError:  # those for speech or translation need inputs of their own
        return False


def test_every_template_takes_any_history_and_any_schema(llama_cpp_dir):
    names = sorted(path.stem for path in (llama_cpp_dir / "models/templates").glob("*.jinja"))
    checked = 0
    for name in names:
        if name.endswith("-tts") or not takes_a_question(
            model := real_template(llama_cpp_dir, name)
        ):
            continue
        for seed in range(checked * HISTORIES_EACH, (checked + 1) * HISTORIES_EACH):
            messages, words = random_history(seed)
            text = rendered(model, messages, tools=TOOLS if seed % 4 else None)
            lost = {word.partition("_")[0] for word in words if word not in text}
            assert lost <= {LEFT_OUT.get(name)}, (name, seed)
        text = rendered(model, [USER], tools=schema_tools())
        for at, (_, word) in enumerate(SCHEMAS):
            assert f"tool_{at}_" in text and word in text, (name, at)
        checked += 1
    assert checked >= 75


@pytest.mark.parametrize("name", [*STYLED, "openai-gpt-oss-120b"])
def test_results_take_the_places_of_their_calls(llama_cpp_dir, name):
    call, *results = calling([("book", {"code": f"code of {i}"}) for i in range(3)])
    model, aside = real_template(llama_cpp_dir, name), {"role": "user", "content": "Hurry."}
    expected = rendered(model, [USER, call, *results, aside], tools=TOOLS)
    shuffled = [USER, call, results[2], aside, results[0], results[1]]
    assert rendered(model, shuffled, tools=TOOLS) == expected
    assert re.findall(r"result of call0000(\d)", expected) == list("012")


def test_results_that_are_missing_repeated_late_or_without_an_id():
    call, first, second, _ = calling([("book", {"code": str(i)}) for i in range(3)])

    def results(*messages):
        text = rendered(chat_model(), [USER, *messages])
        return re.findall(r"(?s)(?:tool\n|call of book:\n<tool_response>\n)(.*?)\n?<", text)

    one, two, none = first["content"], second["content"], "[no result]"
    assert results(call, second) == [none, two, none]
    assert results(call, second, {**first, "tool_call_id": ["lost"]}) == [one, two, none]
    assert results(call, first, {**first, "content": "More."}) == [f"{one}\n\nMore.", none, none]
    assert results(call, first, REPLY, second) == [one, none, none, two]
    apart = [{**call, "tool_calls": [made]} for made in call["tool_calls"][:2]]
    assert results(*apart, REPLY, second, first) == [one, two]


def test_a_history_cut_down_to_a_result_in_the_users_words(llama_cpp_dir):
    result = {"role": "user", "content": "<tool_response>\nnoon\n</tool_response>"}
    assert result["content"] in rendered(real_template(llama_cpp_dir, "Qwen3.5-4B"), [result])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ('{"line": "a\nb"}', {"line": "a\nb"}),
        (json.dumps(nested(MAX_DEPTH)), nested(MAX_DEPTH)),
        (nested(MAX_DEPTH), nested(MAX_DEPTH)),
        ("[1]", {"arguments": [1]}),
        ("null", {}),
        *(
            (text, {"arguments": text})
            for text in (
                '{"line": "echo "ready" now"}',
                r'{"line": "grep \d+ log"}',
                r'{"line": "\ud800"}',
                "{}{}",
                "[" * 5000,
            )
        ),
    ],
    ids=lambda _: "",
)
def test_past_arguments_are_never_refused(given, read):
    message, _ = read_messages(calling([("run", given)], as_text=False))
    assert message["tool_calls"][0]["function"]["arguments"] == read


def test_the_older_form_of_calls_is_history_too():
    call = {"role": "assistant", "function_call": {"name": "book", "arguments": '{"code": "007"}'}}
    text = rendered(chat_model(), [USER, call, {"role": "function", "content": "Booked."}])
    assert '"007"' in text and "tool\nBooked." in text


def test_only_the_newest_question_may_not_hold_an_image():
    call, result = calling([("look", {})])
    seen = {**result, "content": IMAGE["content"]}
    for messages in (
        [IMAGE, REPLY, USER],
        [IMAGE, USER],
        [IMAGE, call, result],
        [USER, call, seen],
    ):
        text = rendered(chat_model(), messages)
        assert "[image omitted" in text and "secret" not in text
    for messages in ([USER, REPLY, IMAGE], [IMAGE, REPLY], [USER, call, result, IMAGE]):
        with pytest.raises(ValueError, match=r"'image_url'.*only text"):
            rendered(chat_model(), messages)
