"""What a request asks for happens, in every API. What is refused is in `test_bad_requests.py`."""

import json
import re
import uuid
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from runtime.server.apis import unsupported
from support.scripted_model import THINKING
from support.serving import ASK, CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, asking, hermes
from support.text_models import END, calling

CHAT_ROUTES = (CHAT, RESPONSES, MESSAGES)
YES_OR_NO = 'root ::= "yes" | "no"'
BOOLEAN = {"type": "boolean"}


def answer(client, route, **fields):
    reply = client.fetch(route, asking(route, **fields))
    match reply.json:
        case (
            {"choices": [{"message": {"content": text}} | {"text": text}]}
            | {"output": [*_, {"content": [{"text": text}]}]}
            | {"content": [*_, {"text": text}]}
        ):
            return text
    pytest.fail(reply.text)


def arguments(client, route, functions, **fields):
    """Of the first call, when the tools are sent in the route's own shape."""
    shapes = {
        CHAT: lambda f: {"type": "function", "function": f},
        RESPONSES: lambda f: {"type": "function", **f},
        MESSAGES: lambda f: {**f, "input_schema": f["parameters"]},
    }
    reply = client.fetch(route, asking(route, tools=[*map(shapes[route], functions)], **fields))
    match reply.json:
        case {"choices": [{"message": {"tool_calls": [{"function": call}, *_]}}]}:
            return json.loads(call["arguments"])
        case {"output": [{"arguments": text}, *_]}:
            return json.loads(text)
        case {"content": [{"input": given}, *_]}:
            return given
    pytest.fail(reply.text)


@pytest.mark.parametrize("route", ROUTES)
def test_every_spelling_of_a_format_binds_the_answer(serving, route):
    client = serving("Perhaps.")
    words = [
        *({name: YES_OR_NO} for name in ("grammar", "guided_grammar", "ebnf")),
        *({name: "yes|no"} for name in ("regex", "guided_regex")),
        {"grammar": 'start: "yes" | "no"'},
        {"guided_choice": ["yes", "no"], "grammar": ""},
        {"structured_outputs": {"choice": ["yes", "no"], "json": None, "disable_fallback": True}},
        {"structured_outputs": {"regex": "yes|no"}},
        {"structured_outputs": {"grammar": YES_OR_NO}},
    ]
    booleans = [
        {"json_schema": BOOLEAN, "guided_json": json.dumps(BOOLEAN)},
        {"json_schema": BOOLEAN, "response_format": {"type": "json_object"}},
        {"structured_outputs": {"json": BOOLEAN}},
    ]
    for fields in words:
        assert answer(client, route, **fields) in ("yes", "no"), fields
    for fields in booleans:
        assert answer(client, route, **fields).strip() in ("true", "false"), fields
    assert answer(client, route, limit=1, structured_outputs={"json_object": True})[0] == "{"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Record(pydantic.BaseModel):
    path: Path
    key: pydantic.UUID4
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    counts: dict[str, int] = pydantic.Field(json_schema_extra={"propertyNames": {"type": "string"}})


def test_a_schema_from_pydantic_is_an_answer_format(serving):
    record = Record(path="a/b", key=uuid.uuid4(), pet=Dog(kind="dog"), counts={"a": 1})
    client = serving(record.model_dump_json().encode())
    typed = {"type": "json_schema", "json_schema": {"schema": Record.model_json_schema()}}
    assert Record.model_validate_json(answer(client, CHAT, response_format=typed)) == record


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_strict_tool_binds_a_call_that_the_model_chose(serving, route):
    client = serving(hermes([("order", {"dish": "cake"})]))
    schema = {"type": "object", "properties": {"dish": {"const": "fish"}}, "required": ["dish"]}
    for strict, dish in [(False, "cake"), (True, "fish")]:
        tool = {"name": "order", "parameters": schema, "strict": strict}
        assert arguments(client, route, [tool], limit=200) == {"dish": dish}


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_required_call_relaxes_only_what_cannot_be_enforced(serving, route):
    fields = {
        "code": {"type": "string", "pattern": "^(?!x).*$"},
        "size": {"enum": [3]},
        "again": {"$ref": "#/properties/size"},
    }
    odd = {"name": "odd", "parameters": {"properties": fields, "required": list(fields)}}
    client = serving(hermes([("odd", {"code": "a", "size": 4, "again": 5})]).encode())
    tools = [{"name": "plain", "parameters": {}}, odd]
    choice = {"type": "any"} if route == MESSAGES else "required"
    made = arguments(client, route, tools, tool_choice=choice, parallel_tool_calls=False, limit=99)
    assert made == {"code": "a", "size": 3, "again": 3}


@pytest.mark.parametrize("route", ROUTES)
def test_limits_stops_and_biases_in_the_spellings_of_other_servers(serving, route):
    client = serving(b"abc")
    (a,), (c,), (z,) = map(client.tokenizer.encode, "acz")
    assert answer(client, route, logit_bias=[], min_tokens=0, bad_words=[], n=1) == "abc"
    assert answer(client, route, n_predict=2) == "ab"
    assert answer(client, route, stop_token_ids=[c]) == answer(client, route, stop="c") == "ab"
    assert answer(client, route, limit=1, logit_bias=[[a, False], [z, 30]]) == "z"


@pytest.mark.parametrize(
    ("thought", "budget", "kept"),
    [("z" * 9, 5, "zzzzz"), ("z" * 9, 0, ""), ("ж" * 9, 5, "жжж"), ("zz</think>", 50, "zz")],
)
@pytest.mark.parametrize("regex", [None, "Done"])
def test_reasoning_ends_at_its_budget(serving, thought, budget, kept, regex):
    client = serving("", template=THINKING)
    encode = partial(client.tokenizer.encode, parse_special=True)
    (opening,), (closing,) = encode("<think>"), encode("</think>")

    def script(history):
        if opening not in history:
            return opening
        marker, text = (closing, f"Done{END}") if closing in history else (opening, thought)
        return encode(text)[len(history) - history.index(marker) - 1]

    client.engine.backend.script = script
    thinking = {"type": "enabled", "budget_tokens": budget}
    blocks = client.fetch(MESSAGES, asking(MESSAGES, thinking=thinking, regex=regex)).json[
        "content"
    ]
    assert ("".join(b.get("thinking", "") for b in blocks), blocks[-1]["text"]) == (kept, "Done")


def test_a_budget_spares_an_answer_and_a_call_begun_in_the_reasoning(serving):
    client = serving("Plain text.", template=THINKING)
    assert answer(client, CHAT, thinking_token_budget=0) == "Plain text."
    given, tool = {"text": "word " * 30}, {"name": "write", "parameters": {}}
    serving("<think>" + hermes([("write", given)]), template=THINKING)
    assert arguments(client, CHAT, [tool], reasoning_budget_tokens=20) == given


def test_what_is_left_out_is_logged_once(serving, caplog):
    unsupported.log_once.cache_clear()
    client = serving("Fine.")
    hosted = {CHAT: "web_search", RESPONSES: "file_search", MESSAGES: "web_fetch_20250910"}
    for _ in range(2):
        answer(client, COMPLETIONS, mirostat=0, typical_p=1, n_keep=4, user="me")
        for route, kind in hosted.items():
            assert answer(client, route, tools=[{"type": kind}]) == "Fine."
    named = re.findall(r"'(\w+)'", caplog.text)
    assert named == ["n_keep", *hosted.values()]


def test_a_final_message_is_continued_on_request(serving):
    client = serving(b"Once upon a time")
    messages = [*ASK, {"role": "assistant", "content": "O"}]
    assert answer(client, CHAT, messages=messages, continue_final_message=True) == "nce upon a time"


def test_results_in_the_other_order_follow_their_own_calls(serving):
    client = serving("Fine.")
    call, first, second = calling([("book", {"code": "a"}), ("book", {"code": "b"})])
    answer(client, CHAT, messages=[*ASK, call, second, first])
    assert re.findall(r"result of call0000(\d)", client.prompts[0]) == ["0", "1"]


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_in_chat_completions(serving, stream):
    client = serving(hermes([("run", {"input": 'echo "a"\n'}), ("run", {"code": "ls"})]))
    tools = [{"type": "custom", "custom": {"name": "run", "description": "Runs a line."}}]
    reply = client.fetch(CHAT, asking(CHAT, tools=tools, stream=stream))
    inputs = [json.loads(text) for text in re.findall(r'"input":(".*?")\}', reply.text)]
    assert [text for text in inputs if text] == ['echo "a"\n', "ls"]
    assert '"function"' not in reply.text and "Runs a line." in client.prompts[0]

    call = {"id": "a", "type": "custom", "custom": {"name": "run", "input": "pwd"}}
    answer(serving("Fine."), CHAT, messages=[*ASK, {"role": "assistant", "tool_calls": [call]}])
    assert '{"input": "pwd"}' in client.prompts[0]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_every_spelling_of_the_switch_for_thinking(serving, route):
    client = serving("Fine.", template="{{ enable_thinking }} {{ reasoning_effort }}" + THINKING)
    for fields, start in [
        ({"thinking": {"type": "disabled"}}, "False <"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "True <"),
        ({"enable_thinking": False}, "False <"),
        ({"think": True, "reasoning": {"effort": "low", "summary": "auto"}}, "True low<"),
        ({"reasoning": {"enabled": False}, "reasoning_effort": "high"}, "False high<"),
    ]:
        answer(client, route, **fields)
        assert client.prompts[-1].startswith(start), fields


def with_result(route, result):
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "a", "output": result}
        return {"input": [*ASK, call, output]}
    if route == CHAT:
        call, output = calling([("f", {})])
        return {"messages": [*ASK, call, {**output, "content": result}]}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    output = {"type": "tool_result", "tool_use_id": "a", "content": result}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [output]}]
    return {"messages": [*ASK, *turns]}


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_whatever_a_tool_returned_reaches_the_model(serving, route):
    client = serving("Fine.")
    data = [{"ok": True}, 0, [1, 2], [{"text": "a"}], [{"type": "json", "json": {"a": 1}}]]
    data += [[{"type": "resource", "resource": {"text": "a"}}]]
    mixed = [{"type": "text", "text": "a"}, {"b": 1}, {"type": "image", "data": "OPAQUE"}]
    for result, read in [
        *((one, json.dumps(one)) for one in data),
        (mixed, 'a\n{"b": 1}\n[image omitted: the model reads only text]'),
        ("half of \ud83d", "half of \ufffd"),
    ]:
        assert client.fetch(route, with_result(route, result)).status == 200
        assert f"tool\n{read}<" in client.prompts[-1]


def test_reasoning_that_comes_back_as_a_part(serving):
    template = THINKING.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    client = serving("Fine.", template=template)
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Yes."]
    reply = {"role": "assistant", "content": parts, "reasoning_content": ""}
    answer(client, CHAT, messages=[*ASK, reply, *ASK])
    assert "assistant\nHm.|Yes.<" in client.prompts[0]
