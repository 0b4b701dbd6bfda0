import json
import re
from typing import Literal

import pydantic
import pytest

from runtime.server.stored import StoredItems
from support.scripted_model import THINKING
from support.serving import ASK, RESPONSES, hermes
from support.text_models import CALLS
from support.text_models import TOOLS as CHAT_TOOLS

TOOLS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]
PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'
PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch hunk+"},
}


def streamed_text(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else getattr(item, "input", "")


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    """A stream's deltas and finished items must add up to its last event."""

    def ask(given="Hi", **fields):
        fields |= {"model": "any", "input": given}
        if request.param == "whole":
            return server.openai.responses.create(**fields)
        events = list(server.openai.responses.create(stream=True, **fields))
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == (
            "response.created",
            f"response.{response.status}",
        )
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = (e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
            assert "".join(deltas) == streamed_text(item)
        return response

    return ask


def test_a_reply_and_its_usage(serving, create):
    client = serving(b"Hello.")
    first, again = (create(instructions="Be brief.", store=False) for _ in range(2))
    assert (first.output_text, first.status, first.usage.output_tokens) == (
        "Hello.",
        "completed",
        7,
    )
    assert again.usage.input_tokens_details.cached_tokens == first.usage.input_tokens - 1
    assert client.prompts[0].startswith("<|im_start|>system\nBe brief.")


def test_a_reply_cut_off_is_incomplete(serving, create):
    serving(b"Hello.")
    reply = create(max_output_tokens=2)
    assert (reply.output_text, reply.status, reply.output[0].status) == ("He", *["incomplete"] * 2)
    assert reply.incomplete_details.reason == "max_output_tokens"


def test_reasoning_text_and_calls_make_a_round_trip(serving, create):
    template = THINKING.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    client = serving("<think>Hm.</think>On it." + hermes(CALLS), template=template)
    reply = create(tools=[*TOOLS, {"type": "web_search"}])
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text) == ("Hm.", "On it.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"from {call.name}"}
        for call in calls
    ]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    create([question, *reply.output, *results], tools=TOOLS)
    prompt = client.prompts[-1]
    assert prompt.count("<|im_start|>assistant") == 2
    assert all(part in prompt for part in ("Hm.|On it.", '"007"', "from book", "from get-time"))


def test_a_refusal_and_a_result_without_an_id_are_history_too(serving, create):
    client = serving("Fine.")
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}
    call = {"type": "function_call", "call_id": "a", "name": "get-time", "arguments": "{}"}
    create([refused, call, {"type": "function_call_output", "output": "noon"}])
    assert "I cannot." in client.prompts[0] and "noon" in client.prompts[0]


def test_a_function_in_a_namespace(serving, create):
    client = serving(hermes([("clock__get-time", {})]))
    tools = [{"type": "namespace", "name": "clock", "description": "Time.", "tools": TOOLS[1:]}]
    (call,) = create(tools=tools).output
    assert (call.namespace, call.name) == ("clock", "get-time")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    create([{"role": "user", "content": "Hi"}, call, result], tools=tools)
    assert client.prompts[-1].count("clock__get-time") == 2 and "Time." in client.prompts[-1]


def test_a_custom_tool_makes_a_round_trip(serving, create):
    client = serving(hermes([("apply_patch", {"input": PATCH})]))
    (call,) = create(tools=[PATCH_TOOL]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert all(part in client.prompts[0] for part in ("Edits files.", "begin_patch hunk+"))

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched."}
    action = {"type": "search", "query": "a query"}
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": action}
    create([*ASK, search, call, result], tools=[PATCH_TOOL])
    said = ["a query", "completed", json.dumps(PATCH, ensure_ascii=False), "tool\nPatched."]
    assert sorted(said, key=client.prompts[-1].index) == said


def test_half_a_custom_input_is_never_handed_out(serving, create):
    said = hermes([("apply_patch", {"input": "line\n" * 200 + "THE END"})])
    serving(said.encode())
    reply = create(tools=[PATCH_TOOL], max_output_tokens=said.index("THE END"))
    assert reply.status == "incomplete" and not any(getattr(i, "input", "") for i in reply.output)


def test_a_custom_tool_can_be_forced_and_held_to_a_regex(serving, create):
    serving("No.")
    tool = {**PATCH_TOOL, "format": {"type": "grammar", "syntax": "regex", "definition": "a{3}"}}
    (call,) = create(tools=[tool], tool_choice={"type": "custom", "name": "apply_patch"}).output
    assert call.input == "aaa"


@pytest.mark.parametrize(
    ("kind", "field", "given", "output"),
    [
        ("apply_patch", "operation", {"type": "update_file", "path": "a", "diff": "@@"}, "Done."),
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "Done.", "stderr": ""}]),
        ("local_shell", "action", {"command": ["ls"]}, "Done."),
    ],
)
def test_built_in_tools_that_the_client_runs(serving, create, kind, field, given, output):
    client = serving(hermes([(kind, given)]))
    (call,) = create(tools=[{"type": kind}]).output
    assert call.type == f"{kind}_call" and given.items() <= getattr(call, field).to_dict().items()
    result = {"type": f"{kind}_call_output", "call_id": call.call_id, "output": output}
    create([*ASK, call, result], tools=[{"type": kind}])
    assert all(json.dumps(value) in client.prompts[-1] for value in given.values())
    assert "Done." in client.prompts[-1]


def test_a_deferred_tool_waits_only_for_a_search_that_can_happen(serving, create):
    client = serving(hermes([("tool_search", {"query": "time"})]))
    deferred = {**TOOLS[1], "defer_loading": True}
    tools = [deferred, {"type": "tool_search", "execution": "client", "description": "Finds."}]
    (call,) = create(tools=tools).output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "time"})
    assert "get-time" not in client.prompts[-1]
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [deferred]}
    create([*ASK, call, found], tools=tools)
    assert "The get-time tool" in client.prompts[-1]
    create("Hello", tools=[deferred, {"type": "tool_search"}])
    assert "The get-time tool" in client.prompts[-1]


def test_whatever_another_server_handed_out_is_history(serving, create):
    client = serving("Fine.")
    image = {"type": "input_image", "image_url": "data:,OPAQUE"}
    shot = {"type": "computer_screenshot", "image_url": "data:,OPAQUE"}
    items = [
        {"type": "compaction", "encrypted_content": "OPAQUE"},
        {"role": "user", "content": [image]},
        {"type": "reasoning", "summary": [], "encrypted_content": "OPAQUE"},
        {"type": "image_generation_call", "id": "a", "result": "OPAQUE", "status": "completed"},
        {"type": "mcp_call", "id": "b", "name": "find", "arguments": "{}", "output": "word 1"},
        {"type": "code_interpreter_call", "id": "c", "code": "word 2", "outputs": None},
        {"type": "computer_call", "call_id": "d", "action": {"type": "type", "text": "word 3"}},
        {"type": "function_call", "call_id": "e", "name": "look", "arguments": "word 4"},
        {"type": "function_call_output", "call_id": "e", "output": [image]},
        {"type": "computer_call_output", "call_id": "d", "output": shot},
        {"type": "from_next_year", "text": "word 5"},
        {"type": "additional_tools", "role": "developer", "tools": TOOLS[1:]},
    ]
    assert create(items).output_text == "Fine."
    (prompt,) = client.prompts
    assert re.findall(r"word (\d)", prompt) == list("12345") and "OPAQUE" not in prompt
    assert prompt.count("[image omitted") == 2 and "The get-time tool" in prompt


def test_a_stream_that_overflows_the_context_fails_with_its_code(serving):
    client = serving("Fine.", context=64)
    body = {"input": "word " * 100, "truncation": "auto"}
    whole, streamed = (client.fetch(RESPONSES, {**body, "stream": s}) for s in (False, True))
    assert (whole.status, whole.json["error"]["code"]) == (400, "context_length_exceeded")
    assert streamed.status == 200 and "text/event-stream" in streamed.headers["content-type"]
    first, *_, last = map(json.loads, re.findall(r"data: (.*)", streamed.text))
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    error = last["response"]["error"]
    assert error["code"] == "context_length_exceeded"
    assert re.search(r"holds 64; truncation is not", error["message"])


def test_a_forced_call(serving, create):
    serving("No.")
    (call,) = create(tools=TOOLS, tool_choice={"type": "function", "name": "get-time"}).output
    assert (call.name, call.arguments) == ("get-time", "{}")


def test_the_sdk_parses_a_streamed_format(serving):
    class Meal(pydantic.BaseModel):
        dish: Literal["fish"]

    client = serving("<think>Hm.</think>Not JSON", template=THINKING)
    with client.openai.responses.stream(model="any", input="Hi", text_format=Meal) as stream:
        assert stream.get_final_response().output_parsed == Meal(dish="fish")


def test_a_failure_ends_the_stream(serving):
    client = serving("Fine.")
    client.engine.backend.before_step = lambda batch: 1 / 0
    *_, last = client.openai.responses.create(model="any", input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_items_may_come_back_as_their_ids(serving, create):
    template = THINKING.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    client = serving("<think>Hm.</think>On it." + hermes(CALLS[:1]), template=template)

    def prompt_after(items, call, **fields):
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Booked."}
        create([*ASK, *items, result], tools=TOOLS, **fields)
        return client.prompts[-1]

    for store, salt, known in [(True, "", True), (False, "", False), (True, "other", False)]:
        items = create(tools=TOOLS, store=store).output
        ids = [{"type": "item_reference", "id": item.id} for item in items]
        prompt = prompt_after(ids, items[-1], extra_body={"cache_salt": salt})
        assert (prompt == prompt_after(items, items[-1])) == known
        assert ("[no longer stored]" in prompt) != known == ("On it." in prompt)


def test_the_items_longest_unused_make_room(monkeypatch):
    monkeypatch.setattr("runtime.server.stored.MAX_CHARACTERS", 4)
    stored = StoredItems()
    for name in "aab":
        stored.put(name, name * 2)
    stored.get("a")
    stored.put("c", "cc")
    assert list(map(stored.get, "abc")) == ["aa", None, "cc"]


def test_a_call_that_broke_off_is_incomplete_though_text_follows(serving, create):
    said = hermes([("book", {"code": "word " * 80, "seats": 1})]).replace("1}", "1 + 1}")
    serving(said)
    reply = create(tools=TOOLS)
    assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
    assert reply.output_text == said
