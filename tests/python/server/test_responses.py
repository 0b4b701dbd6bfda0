import json
from typing import Literal

import pydantic
import pytest

from support.scripted_model import THINKING
from support.serving import hermes
from support.text_models import CALLS
from support.text_models import TOOLS as CHAT_TOOLS

TOOLS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]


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
            called = item.type == "function_call"
            assert "".join(deltas) == (item.arguments if called else item.content[0].text)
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
    assert client.prompts[-1].count("clock__get-time") == 2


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
