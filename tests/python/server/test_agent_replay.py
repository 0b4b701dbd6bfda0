"""A coding agent's traffic, through a real template and a cache too small to keep all of it."""

import random

import pytest

from support.scripted_model import user_messages
from support.serving import CHAT, MESSAGES, asking, hermes
from support.text_models import TOOLS, real_template

TURNS = 30
WORDS = ["type", "string", "description", "object", "required", "function", "seats", "window"]


def prose(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def model(prompt):
    """Thinks, and answers after every four calls."""
    results = prompt.count("<tool_response>\n")
    if results % 4 == 0 and user_messages(prompt)[-1].startswith("<tool_response>"):
        return "<think>\nThat is all.\n</think>\n\nDone."
    call = hermes([("book", {"code": f"{results:03}", "seats": 2})])
    return f"<think>\nLook at {results}.\n</think>\n\n{call}"


def chat_turn(client, system, history, result):
    """Plays one turn. Returns the prompt's length, and how much of it was cached."""
    messages = [{"role": "system", "content": system}, *history]
    reply = client.fetch(CHAT, {"messages": messages, "tools": TOOLS}).json
    history.append(message := reply["choices"][0]["message"])
    for call in message.get("tool_calls", ()):
        history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def messages_turn(client, system, history, result):
    header = f"x-anthropic-billing-header: cc_version=2.1; cch={len(history):05x};"
    body = {
        "system": [{"type": "text", "text": text} for text in (header, system)],
        "tools": [{**t["function"], "input_schema": t["function"]["parameters"]} for t in TOOLS],
    }
    reply = client.fetch(MESSAGES, {**body, "messages": history}).json
    history.append({"role": "assistant", "content": reply["content"]})
    if reply["stop_reason"] == "tool_use":
        block = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"]}
        history.append({"role": "user", "content": [{**block, "content": result}]})
    cached = reply["usage"]["cache_read_input_tokens"]
    return cached + reply["usage"]["input_tokens"], cached


@pytest.mark.parametrize("play", [chat_turn, messages_turn])
def test_an_agent_reuses_what_it_has_sent(serving, llama_cpp_dir, play):
    template = real_template(llama_cpp_dir, "Qwen-Qwen3-0.6B").metadata["tokenizer.chat_template"]
    client = serving(model, template=template, context=8192, page_size=64)
    system, history, turns = prose(1200, "system"), [], []
    for turn in range(TURNS):
        if not history or history[-1]["role"] == "assistant":
            history.append({"role": "user", "content": prose(10, turn)})
        turns.append(play(client, system, history, prose(25, turn)))
        assert client.fetch(CHAT, asking(CHAT, prose(150, f"side {turn}"), limit=1)).status == 200

    lengths, cached = zip(*turns, strict=True)
    reused = sum(map(min, lengths, cached[1:])) / sum(lengths[:-1])
    print(f"reused {reused:.1%} of prompts from {lengths[0]} to {lengths[-1]} tokens")
    assert reused >= 0.95
    assert client.engine.backend.computed > 1.5 * 8192  # so pages were evicted
    assert sum(message["role"] == "assistant" for message in history) == TURNS
