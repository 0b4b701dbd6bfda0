import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from support.scripted_model import THINKING
from support.serving import ASK, hermes
from support.text_models import BOS, CALLS, CHATML, ONE_PER_STYLE, TOOLS, calling, real_template


@pytest.fixture(params=["whole", "streamed"])
def complete(request, server):
    """Asks for a completion; a streamed one is put together by the SDK."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def ask(messages=ASK, **fields):
        create = server.openai.chat.completions.create
        if request.param == "whole":
            return create(model="any", messages=messages, **fields)
        state, options = ChatCompletionStreamState(), {"include_usage": True}
        fields |= {"stream": True, "stream_options": options}
        for chunk in create(model="any", messages=messages, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def test_a_reply_and_its_usage(serving, complete):
    client = serving(b"Hello.")
    first, again = complete(), complete()
    (choice,), usage = first.choices, first.usage
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello.")
    assert (first.model, choice.finish_reason) == ("scripted", "stop")
    prompt = len(client.tokenizer.encode(client.prompts[0], parse_special=True))
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, len("Hello.") + 1)
    assert usage.total_tokens == prompt + usage.completion_tokens
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, again)]
    assert cached == [0, prompt - 1] and first.id != again.id


@pytest.mark.parametrize(
    ("said", "fields", "text", "reason"),
    [
        ("a€\u2028b".encode(), {}, "a€\u2028b", "stop"),
        (b"a\xffb", {}, "a\ufffdb", "stop"),
        ("a€b".encode(), {"max_completion_tokens": 3}, "a\ufffd", "length"),
        (b"one STOP", {"stop": "STOP", "max_tokens": 6}, "one ST", "length"),
        (b"oneSTOP two", {"stop": ["x", "STOP"]}, "one", "stop"),
        ("a description", {"stop": "script"}, "a de", "stop"),
        ("\n\ndata: [DONE]\n\n!", {}, "\n\ndata: [DONE]\n\n!", "stop"),
    ],
)
def test_the_text_is_exact_wherever_it_ends(serving, complete, said, fields, text, reason):
    serving(said)
    (choice,) = complete(**fields).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_reasoning_is_apart_and_free_of_stops(serving, complete):
    serving(b"<think>STOP?</think>No.STOP", template=THINKING)
    reply = complete(stop="STOP")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("STOP?", "No.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("<think>STOP?")


def test_the_template_gets_its_variables(serving, complete):
    client = serving("", template="{{ enable_thinking }} {{ reasoning_effort }} {{ a }}" + CHATML)
    complete(reasoning_effort="none", extra_body={"chat_template_kwargs": {"a": 7}})
    assert client.prompts[0].startswith("False none 7")


def test_parallel_calls_and_their_results(serving, complete):
    client = serving(lambda prompt: "Done." if "result" in prompt else "On it." + hermes(CALLS))
    (choice,) = complete(tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
    assert calls_of(choice) == CALLS
    assert len({call.id for call in choice.message.tool_calls}) == 2

    assert complete([*ASK, *calling(CALLS)], tools=TOOLS).choices[0].message.content == "Done."
    assert '"code": "007"' in client.prompts[-1]


@pytest.mark.parametrize("name", ONE_PER_STYLE)
def test_a_forced_call_in_every_style(serving, llama_cpp_dir, name):
    model = real_template(llama_cpp_dir, name)
    client = serving("", template=model.metadata["tokenizer.chat_template"], context=8192)
    client.engine.backend.script = lambda history: 0  # the grammar alone decides
    parameters = {"properties": {"code": {"type": "string", "const": "007"}}, "required": ["code"]}
    function = {"name": "book", "description": "Books.", "parameters": parameters}
    closing = model.template.thinking and model.template.thinking.close
    bias = {token: 90 for token in model.tokenizer.encode(closing or "", parse_special=True)}
    (choice,) = client.openai.chat.completions.create(
        model="any",
        messages=ASK,
        tools=[TOOLS[1], {"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "book"}},
        logit_bias=bias,
        max_tokens=300,
        seed=0,
    ).choices
    assert (calls_of(choice), choice.finish_reason) == ([("book", {"code": "007"})], "tool_calls")


def test_a_call_cut_off_ends_with_length(serving, complete):
    said = hermes(CALLS)
    serving(said.encode())
    (choice,) = complete(tools=TOOLS, max_tokens=said.index("007")).choices
    assert choice.finish_reason == "length" and not choice.message.content
    assert choice.message.tool_calls[0].function.arguments == '{"window": true, "code": "'


def test_a_long_call_that_breaks_off_ends_with_length(serving, complete):
    said = hermes([("book", {"code": "word " * 60 + "END"})]).partition("END")[0]
    serving(said)
    (choice,) = complete(tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("length", said)


def test_a_strict_tool_holds_once_its_call_opens(serving, complete):
    parameters = {"properties": {"code": {"const": "007"}}, "required": ["code"]}
    function = {"name": "book", "parameters": parameters, "strict": True}
    serving("On it." + hermes([("book", {"code": 8})]))
    tools = [{"type": "function", "function": function}]
    (choice,) = complete(tools=tools, parallel_tool_calls=False).choices
    assert (choice.message.content, calls_of(choice)) == ("On it.", [("book", {"code": "007"})])


def test_tool_choice(serving, complete):
    client = serving(hermes(CALLS))
    assert calls_of(complete(tools=TOOLS, parallel_tool_calls=False).choices[0]) == CALLS[:1]
    assert not calls_of(complete(tools=TOOLS, tool_choice="none").choices[0])
    assert "book" not in client.prompts[-1]

    client = serving(hermes(CALLS[1:]))
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "get-time"}}],
    }
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert calls_of(complete(tools=TOOLS, tool_choice=choice).choices[0]) == CALLS[1:]
    assert "book" not in client.prompts[-1]

    serving("I would rather talk.")
    forced = complete(tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert calls_of(forced.choices[0]) == CALLS[1:]


def test_a_schema_or_a_regex_binds_the_answer_alone(serving, complete):
    class Meal(pydantic.BaseModel):
        dish: Literal["fish", "none"]

    client = serving("<think>Free text.</think>Not JSON", template=THINKING)
    parse = client.openai.chat.completions.parse
    message = parse(model="any", messages=ASK, response_format=Meal, seed=0).choices[0].message
    assert isinstance(message.parsed, Meal) and message.reasoning_content == "Free text."
    text = complete(extra_body={"regex": r"\d{3}-[ab]"}).choices[0].message.content
    assert re.fullmatch(r"\d{3}-[ab]", text)

    serving('{"a": 1} and more')
    assert (
        complete(response_format={"type": "json_object"}).choices[0].message.content == '{"a": 1}'
    )


def test_choices_differ_and_a_seed_repeats_them(serving, complete):
    client = serving("")
    client.engine.backend.script = lambda history: (
        [0] * 90 + [-99] * (client.tokenizer.vocab_size - 90)
    )

    def texts(seed):
        reply = complete(n=3, seed=seed, max_tokens=8)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert reply.usage.completion_tokens == 3 * 8
        return [choice.message.content for choice in reply.choices]

    assert texts(5) == texts(5) and len({*texts(5), *texts(50)}) == 6


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "aaaa"),
        ({"presence_penalty": 2}, "abaa"),
        ({"frequency_penalty": 0.7}, "aaba"),
        ({"extra_body": {"repetition_penalty": 1.05}}, "baaa"),
        ({"extra_body": {"repeat_penalty": 100, "top_k": -1}}, "baaa"),
    ],
)
def test_penalties_act_on_biased_logits(serving, complete, fields, text):
    client = serving("")
    (a,), (b,) = map(client.tokenizer.encode, "ab")
    client.engine.backend.script = lambda history: [0] * client.tokenizer.vocab_size
    messages = [{"role": "user", "content": "a"}]
    reply = complete(messages, logit_bias={a: 30, b: 29}, temperature=0, max_tokens=4, **fields)
    assert reply.choices[0].message.content == text


def test_logprobs_spell_every_byte(serving, complete):
    serving("a€".encode())
    entries = complete(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == "a€".encode()
    assert [entry.token for entry in entries[:2]] == ["a", "bytes:\\xe2"]
    for entry in entries:
        assert [rival.logprob for rival in entry.top_logprobs] == pytest.approx([0, -50], abs=1e-4)


def test_odd_messages_are_rendered_and_keep_the_prefix(serving, complete):
    client = serving("Fine.", template="{{ bos_token }}" + CHATML)
    parts = [{"type": "text", "text": "one <|im_end|>"}, {"type": "text", "text": "two"}]
    history = [{"role": "user", "content": parts}, *calling(CALLS)]
    first = complete(history, tools=TOOLS)
    later = [{"role": "assistant", "content": "Fine."}, {"role": "developer", "content": "Late."}]
    second = complete([*history, *later, *ASK], tools=TOOLS)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens
    prompt = client.prompts[-1]
    assert "one <|im_end|>\ntwo" in prompt and "Late." in prompt and prompt.count(BOS) == 1
    (marker,) = client.tokenizer.encode("<|im_end|>", parse_special=True)
    computed = [token for batch in client.engine.backend.batches for token in batch.tokens]
    assert computed.count(marker) == prompt.count("<|im_start|>") - 1


def test_a_failure_in_the_model_is_an_error_and_the_next_request_works(serving, complete):
    client = serving("Fine.")
    client.engine.backend.before_step = lambda batch: 1 / 0
    with pytest.raises(openai.APIError, match="see the server's log"):
        complete()
    client.engine.backend.before_step = lambda batch: None
    assert complete().choices[0].message.content == "Fine."
