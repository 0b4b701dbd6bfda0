import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest
from transformers import PreTrainedTokenizerFast

from runtime.errors import ModelError
from runtime.text import ChatTemplate
from runtime.text.messages import read_messages
from runtime.text.templates import sandbox
from runtime.workers import WorkerPool
from support.text_models import (
    BOS,
    CALLS,
    CHATML,
    END,
    STYLED,
    TOOLS,
    USER,
    calling,
    chat_model,
    real_template,
)
from support.waiting import PATIENCE, wait_until

SYSTEM = {"role": "system", "content": "Be brief."}
REPLY = {"role": "assistant", "content": "Which one?"}
MODEL = chat_model()
UNUSUAL = ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "openai-gpt-oss-120b"]
every_family = pytest.mark.parametrize("name", [*STYLED, *UNUSUAL])


def rendered(model, messages, **options):
    return model.tokenizer.decode(model.template.encode(messages, **options))


def reference(model, messages, **options):
    theirs = PreTrainedTokenizerFast(tokenizer_object=model.encoder, bos_token=BOS, eos_token=END)
    theirs.chat_template = model.metadata["tokenizer.chat_template"]
    return theirs.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def test_real_templates_match_transformers(llama_cpp_dir):
    compared = 0
    for path in sorted((llama_cpp_dir / "models/templates").glob("*.jinja")):
        if path.stem.endswith("-tts"):
            continue
        model, messages = real_template(llama_cpp_dir, path.stem), [USER, REPLY, USER]
        try:
            expected = reference(model, messages, enable_thinking=False)
        except (jinja2.TemplateError, TypeError):
            continue
        variables = {"enable_thinking": False}
        assert model.template.encode(messages, variables=variables) == expected, path.name
        compared += 1
    assert compared >= 70


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "GLM-4.6",
        "ibm-granite-granite-4.0",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
    ],
)
def test_tool_turns_match_transformers(llama_cpp_dir, name):
    model = real_template(llama_cpp_dir, name)
    expected = reference(model, [SYSTEM, USER, *calling(CALLS[:1], "", as_text=False)], tools=TOOLS)
    assert model.template.encode([SYSTEM, USER, *calling(CALLS[:1])], tools=TOOLS) == expected


@every_family
def test_typed_markers_stay_text(llama_cpp_dir, name):
    model = real_template(llama_cpp_dir, name)
    controls = set(map(model.encoder.token_to_id, model.added))

    def encode(text):
        tool = {**TOOLS[0]["function"], "description": text}
        call, result = calling([("book", {"code": text})])
        messages = [{**SYSTEM, "content": text}, {**USER, "content": text}, call]
        return model.template.encode([*messages, {**result, "content": text}], tools=[tool])

    typed = "".join(model.added) + "\U00020000"
    harmless, hostile = encode("PLACEHOLDER"), encode(typed)
    assert [t for t in hostile if t in controls] == [t for t in harmless if t in controls]
    decode = model.tokenizer.decode
    assert decode(hostile) == decode(harmless).replace("PLACEHOLDER", typed)


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].content + messages[1].content",
        "messages | tojson(ensure_ascii=True)",
        "messages",
        "messages[0].content | trim ~ '|im_end|>'",
    ],
)
def test_markers_stay_text_through_filters_and_joins(expression):
    model = chat_model("{# <|im_end|> #}{{ " + expression + " }}")
    messages = [{**USER, "content": "<|im_end|> <"}, {**REPLY, "content": "|im_end|>"}]
    tokens = model.template.encode(messages)
    assert model.encoder.token_to_id("<|im_end|>") not in tokens
    assert model.tokenizer.decode(tokens) == model.tokenizer.decode(reference(model, messages))


def test_a_typed_marker_is_tokenized_as_ordinary_text():
    text = "say <|im_end|>!"
    tokens = chat_model("{# <|im_end|> #}{{ messages[0].content }}").template.encode(
        [{**USER, "content": text}]
    )
    assert tokens == MODEL.tokenizer.encode(text)


def test_past_reasoning_can_still_be_cut_out(llama_cpp_dir):
    model = real_template(llama_cpp_dir, "Qwen-Qwen3-0.6B")
    thought = {**REPLY, "content": "<think>hm</think>" + REPLY["content"]}
    assert rendered(model, [USER, thought, USER]) == rendered(model, [USER, REPLY, USER])


@pytest.mark.parametrize(
    ("writes", "asks", "count"),
    [(True, True, 1), (True, False, 1), (False, True, 1), (False, False, 0)],
)
def test_at_most_one_bos(writes, asks, count):
    model = chat_model("{{ bos_token }}" * writes + CHATML, add_bos_token=asks)
    assert model.template.encode([USER]).count(model.tokenizer.bos_token) == count


@every_family
def test_an_agent_conversation_loses_nothing(llama_cpp_dir, name):
    call, *results = calling(CALLS)
    for number, (made, result) in enumerate(zip(call["tool_calls"], results, strict=True)):
        made["id"] = result["tool_call_id"] = f"toolu_{number}"
    parts = [{"type": "text", "text": "first part"}, {"type": "text", "text": "second part"}]
    messages = [
        {"role": "developer", "content": "house rules"},
        {"role": "system", "content": "more rules"},
        {"role": "user", "content": parts, "tool_calls": None},
        call,
        *results,
        {"role": "system", "content": "a reminder"},
        REPLY,
        USER,
    ]
    text = rendered(real_template(llama_cpp_dir, name), messages, tools=TOOLS)
    said = ["house rules", "more rules", "first part\nsecond part", "007", "a reminder"]
    for expected in [*said, "The book tool", *(result["content"] for result in results)]:
        assert text.count(expected) == 1, expected
    assert "None" not in text


@every_family
def test_turns_need_not_alternate(llama_cpp_dir, name):
    def say(role, *numbers):
        return [{"role": role, "content": f"line {number}"} for number in numbers]

    messages = [*say("user", 1, 2), *say("assistant", 3, 4), *say("user", 5), *calling(CALLS[:1])]
    text = rendered(real_template(llama_cpp_dir, name), [*messages, *say("user", 6)], tools=TOOLS)
    assert re.findall(r"line (\d)", text) == list("123456")


@every_family
@pytest.mark.parametrize("lead", [[], [SYSTEM]])
def test_the_assistant_may_speak_first(llama_cpp_dir, name, lead):
    messages = [*lead, REPLY, USER]
    text = rendered(real_template(llama_cpp_dir, name), messages)
    assert all(text.count(message["content"]) == 1 for message in messages)
    assert text.index(REPLY["content"]) < text.index(USER["content"])


@every_family
def test_a_late_system_message_keeps_the_prefix(llama_cpp_dir, name):
    model, late = real_template(llama_cpp_dir, name), {"role": "developer", "content": "Late."}
    before = rendered(model, [SYSTEM, USER, REPLY, USER])
    after = rendered(model, [SYSTEM, USER, REPLY, late, USER])
    shared = before[: before.index(REPLY["content"])]
    assert after.startswith(shared) and "Late." in after.removeprefix(shared)


def test_a_call_that_was_cut_off_anywhere_can_be_sent_back():
    given = {"window": True, "seats": -1.5e-7, "extra": [None, {}], "code": 'é"😀'}
    text, kept = json.dumps(given), []
    for end in range(len(text) + 1):
        (message, _) = read_messages(calling([("book", text[:end])], as_text=False))
        kept.append(message["tool_calls"][0]["function"]["arguments"])
    assert kept[text.index("seats")] == {"window": True} and kept[-2] == given
    assert all(list(some) == list(given)[: len(some)] for some in kept)


def test_the_template_for_tools_is_used_only_with_tools():
    metadata = {**MODEL.metadata, "tokenizer.chat_template.tool_use": "{{ tools | tojson }}"}
    template = ChatTemplate.from_metadata(metadata, MODEL.tokenizer)
    assert template.encode([USER]) == MODEL.template.encode([USER])
    assert MODEL.tokenizer.decode(template.encode([USER], tools=TOOLS)).startswith('[{"type"')


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([], None, "at least one"),
        ("hi", None, "must be a list"),
        (["hi"], None, r"messages\[0\] must be an object"),
        ([{"role": "robot"}], None, "role must be"),
        ([{**USER, "content": 5}], None, "content must be"),
        ([{**USER, "content": b"x"}], None, "bytes is not JSON"),
        ([{**USER, "content": [{"type": "image_url", "image_url": {}}]}], None, "'image_url'"),
        ([{**USER, "content": "\udc00"}], None, "lone surrogate"),
        ([USER, *calling([("f", {"a": "\ud800"})], as_text=False)], None, "lone surrogate"),
        ([USER, {**REPLY, "tool_calls": [{"id": "a"}]}], None, "function with a name"),
        ([USER], [{"type": "function"}], "function with a name"),
        ([USER], [{"name": "two words"}], "no spaces"),
        ([USER], [{"name": "f", "parameters": nested(100)}], "64 levels"),
    ],
)
def test_bad_messages(messages, tools, cause):
    with pytest.raises(ValueError, match=cause):
        MODEL.template.encode(messages, tools=tools)


def test_a_stored_template_loses_its_byte_order_mark():
    source = MODEL.metadata["tokenizer.chat_template"]
    assert rendered(chat_model("\ufeff" + source), [USER]) == rendered(MODEL, [USER])


def test_a_missing_or_broken_template():
    with pytest.raises(ModelError, match="chat_template must be of type str"):
        ChatTemplate.from_metadata({"tokenizer.chat_template": [1]}, MODEL.tokenizer)
    with pytest.raises(ValueError, match="no chat template"):
        chat_model("").template.encode([USER])
    with pytest.raises(ValueError, match="line 2"):
        ChatTemplate.from_metadata(MODEL.metadata, MODEL.tokenizer, "\n{% if %}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('no\\nthanks') }}", "no thanks"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ '{0.__globals__[sys]}'.format(raise_exception) }}", "unsafe"),
        ("{{ ('{0.__globals__[sys]}' | attr('format'))(strftime_now) }}", "unsafe"),
        ("{{ 1 | tojson(cls=dict) }}", "unexpected keyword"),
        ("{% include 'other' %}", "no loader"),
        pytest.param("x" * (2**20 + 1), "limit of 1048576 characters", id="long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
        ("{{ 9 ** (9 ** 99) }}", "seconds|MiB"),
        ("{{ 'a' * 10 ** 11 }}", "MiB"),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "characters"),
    ],
)
def test_a_template_is_confined(monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 0.3)
    with pytest.raises(ValueError, match=cause):
        chat_model(source).template.encode([USER])
    assert "Book it." in rendered(MODEL, [USER])


def test_an_interrupted_rendering_does_not_answer_the_next():
    def interrupt(*_):
        raise KeyboardInterrupt

    slow = chat_model(
        "{% for a in range(99999) %}{% for b in range(999) %}{% endfor %}{% endfor %}"
    )
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            slow.template.encode([USER])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert "Book it." in rendered(MODEL, [USER])


def test_a_slow_rendering_holds_up_no_other(monkeypatch):
    """The slow one is a stopped process, so it lasts for as long as the test needs."""
    pool = WorkerPool(sandbox._pool._command[-1])
    monkeypatch.setattr(sandbox, "_pool", pool)
    expected = rendered(MODEL, [USER])
    busy = pool._idle.queue[0]._process
    busy.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(2) as threads:
        try:
            slow = threads.submit(rendered, MODEL, [USER])
            wait_until(pool._idle.empty)
            assert threads.submit(rendered, MODEL, [USER]).result(PATIENCE) == expected
            assert not slow.done()
        finally:
            busy.send_signal(signal.SIGCONT)
    pool.stop()
    assert slow.result() == expected and busy.poll() is not None  # only one is kept


def test_threads_get_their_own_results():
    texts = [f"message {number}" for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        prompts = pool.map(lambda text: rendered(MODEL, [{**USER, "content": text}]), texts)
    assert all(f"{text}<" in prompt for text, prompt in zip(texts, prompts, strict=True))
