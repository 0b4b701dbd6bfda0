import json
import re
from typing import get_args

import anthropic
import pytest

from support.scripted_model import THINKING
from support.serving import ASK, MESSAGES, hermes
from support.text_models import CALLS, CHATML
from support.text_models import TOOLS as OPENAI_TOOLS

TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in (tool["function"] for tool in OPENAI_TOOLS)
]


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def ask(messages=ASK, max_tokens=1000, **fields):
        fields |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return server.anthropic.messages.create(**fields)
        with server.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_a_reply_its_usage_and_the_count(serving, create):
    client = serving(b"Hello.")
    given = {"system": "Be brief.", "tools": TOOLS}
    first, again = create(**given), create(**given)
    assert [(block.type, block.text) for block in first.content] == [("text", "Hello.")]
    assert (first.stop_reason, first.usage.output_tokens) == ("end_turn", 7)
    count = client.anthropic.messages.count_tokens(model="any", messages=ASK, **given).input_tokens
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (count, 0)
    assert (again.usage.input_tokens, again.usage.cache_read_input_tokens) == (1, count - 1)


def test_why_it_stopped(serving, create):
    serving(b"one END two")
    stopped, cut = create(stop_sequences=["x", "END"]), create(max_tokens=2)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert stopped.content[0].text == "one "
    assert (cut.stop_reason, cut.stop_sequence, cut.content[0].text) == ("max_tokens", None, "on")


def test_a_full_context_is_not_the_clients_limit(serving, create):
    serving(b"z" * 100, context=64)
    reply = create()
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.output_tokens == 64


def test_text_documents_and_failed_results_reach_the_model(serving, create):
    client = serving("Fine.")
    source = {"type": "text", "media_type": "text/plain", "data": "Milk."}
    texts = [{"type": "text", "text": "Eggs."}]
    found = {"type": "search_result", "title": "Shop", "source": "shop.txt", "content": texts}
    use = {"type": "tool_use", "id": "a", "name": "get-time", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [found], "is_error": True}
    turns = [[{"type": "document", "title": "List", "source": source}], [use], [result]]
    roles = ("user", "assistant", "user")
    create([{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)])
    assert "List\nMilk." in client.prompts[0]
    assert "Error: Shop\nshop.txt\nEggs." in client.prompts[0]


def test_thinking_text_and_calls_make_a_round_trip(serving, create):
    template = THINKING.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    client = serving("<think>Hm.</think>On it." + hermes(CALLS), template=template)
    reply = create(tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}])
    thinking, text, *uses = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm.", "On it.", "tool_use")
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens
    assert thinking.signature and [(use.name, use.input) for use in uses] == CALLS

    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "first result"},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": [text]},
        {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    create([*ASK, *turns], tools=TOOLS)
    said = ["Hm.|On it.", '"code": "007"', "first result", "On it.", "Go on."]
    rest = client.prompts[-1]
    for part in said:
        _, found, rest = rest.partition(part)
        assert found, part


def offered(prompt):
    """By name, as a template without tools of its own is told of them."""
    return {
        tool["name"]: tool for tool in map(json.loads, re.findall(r'(?m)^\{".*"desc.*', prompt))
    }


def test_tools_that_the_client_runs_come_with_their_inputs(serving, create):
    client = serving(hermes([("bash", {"command": "ls"})]), context=8192)
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250124", "name": "str_replace_editor"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory", "input_examples": [{"path": "/sample"}]},
        {"type": "computer_20250124", "name": "computer", "display_width_px": 1234},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    (use,) = create(tools=tools).content
    assert (use.name, use.input) == ("bash", {"command": "ls"})
    shown = offered(client.prompts[0])
    assert list(shown) == [tool["name"] for tool in tools[:-1]]
    bash, older, newer, memory, _ = (tool["parameters"]["properties"] for tool in shown.values())
    assert set(bash) == {"command", "restart"}
    assert "undo_edit" in set(older["command"]["enum"]) - set(newer["command"]["enum"])
    assert newer.keys() - older.keys() == {"insert_text"}
    commands = get_args(get_args(anthropic.types.beta.BetaMemoryTool20250818Command)[0])
    assert set(memory) == {name for command in commands for name in command.model_fields}
    assert (
        "/sample" in shown["memory"]["description"] and "1234" in shown["computer"]["description"]
    )


def test_deferred_tools_are_offered_once_the_conversation_names_them(serving):
    client = serving("Fine.")
    tools = [
        {"name": name, "description": "A tool.", "defer_loading": name != "find"}
        for name in ("find", "added", "found", "never")
    ]

    def names(*turns, tools=tools):
        assert client.fetch(MESSAGES, {"messages": [*ASK, *turns], "tools": tools}).status == 200
        return list(offered(client.prompts[-1]))

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find"}]}
    references = [{"type": "tool_reference", "tool_name": name} for name in ("found", "gone")]
    result = {"type": "tool_result", "tool_use_id": "a", "content": references}
    addition = change("addition", type="tool_reference", name="added")
    inline = change("addition", type="tool_definition", definition={**tools[3], "name": "inline"})
    assert names() == ["find"]
    assert names(addition, inline) == ["find", "added", "inline"]
    assert names(use, {"role": "user", "content": [result]}) == ["find", "found"]
    assert names(addition, change("removal", type="tool_reference", name="find")) == ["added"]
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert names(tools=[hosted, *tools]) == [tool["name"] for tool in tools]


def test_whatever_another_server_handed_out_is_history(serving):
    client = serving("Fine.")
    image = {"type": "image", "source": {"type": "base64", "data": "OPAQUE"}}
    page = {"type": "web_search_result", "title": "word 3", "encrypted_content": "OPAQUE"}
    reply = [
        {"type": "compaction", "content": "word 1"},
        {"type": "redacted_thinking", "data": "OPAQUE"},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "word 2"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [page]},
        {"type": "text", "text": "word 4"},
        {"type": "tool_use", "id": "b", "name": "look", "input": {}},
    ]
    turns = [
        {"role": "user", "content": [image]},
        {"role": "system", "content": "OPAQUE", "clear_at": "next_user_message"},
        {"role": "assistant", "content": []},
        {"role": "assistant", "content": reply},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "b", "content": [image]}],
        },
        {"role": "system", "content": "word 5", "clear_at": "next_user_message"},
    ]
    assert client.fetch(MESSAGES, {"messages": turns}).status == 200
    (prompt,) = client.prompts
    assert re.findall(r"word (\d)", prompt) == list("12345") and "OPAQUE" not in prompt
    assert prompt.count("[image omitted") == 2


def test_events_come_in_order(serving):
    client = serving(b"<think>a</think>b", template=THINKING)
    text = client.fetch(MESSAGES, {"messages": ASK, "stream": True}).text
    events = [event.split("\n") for event in text.strip().split("\n\n")]
    kinds = [name.removeprefix("event: ") for name, _ in events]
    assert kinds == [json.loads(data.removeprefix("data: "))["type"] for _, data in events]
    start, delta, stop = (f"content_block_{stage}" for stage in ("start", "delta", "stop"))
    blocks = [start, delta, delta, stop, start, delta, stop]
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]


def test_a_call_cut_off_keeps_its_whole_arguments(serving, create):
    said = hermes(CALLS)
    serving(said.encode())
    reply = create(tools=TOOLS, max_tokens=said.index("007"))
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {"window": True})


@pytest.mark.parametrize(
    ("choice", "said", "names"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, hermes(CALLS), ["book"]),
        ({"type": "none"}, hermes(CALLS), []),
        ({"type": "tool", "name": "get-time"}, "No.", ["get-time"]),
    ],
)
def test_tool_choice(serving, create, choice, said, names):
    serving(said)
    blocks = create(tools=TOOLS, tool_choice=choice).content
    assert [block.name for block in blocks if block.type == "tool_use"] == names


def test_a_format_and_the_switch_for_thinking(serving, create):
    client = serving("Not JSON", template="{{ enable_thinking }}" + CHATML)
    config = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    reply = create(output_config=config, thinking={"type": "disabled"})
    assert json.loads(reply.content[0].text) == [1] and client.prompts[0].startswith("False")


def test_a_last_assistant_turn_is_continued(serving, create):
    serving(b"Once upon a time")
    reply = create([*ASK, {"role": "assistant", "content": "O"}])
    assert reply.content[0].text == "nce upon a time"


def test_the_billing_header_does_not_spoil_the_cache(serving, create):
    client = serving("Fine.")
    for digest in ("0a1b2", "f9e8d"):
        header = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={digest};"
        reply = create(system=[{"type": "text", "text": text} for text in (header, "Be brief.")])
    assert reply.usage.input_tokens == 1
    assert client.prompts[0].startswith("<|im_start|>system\nBe brief.")


def test_errors_reach_the_sdk(serving, create):
    client = serving("Fine.", context=64)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.* holds 64"):
        create(system="word " * 100)
    client.engine.backend.before_step = lambda batch: 1 / 0
    with pytest.raises(anthropic.APIStatusError, match="see the server's log"):
        create()
