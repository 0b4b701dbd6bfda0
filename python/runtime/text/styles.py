"""How each family of models writes reasoning and tool calls.

The parser, the grammars and the writer below all work from these tables. The parser takes the
whitespace in them as optional.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runtime.text.markers import words
from runtime.text.schemas import TYPES


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    answer_tags: tuple[str, ...] = ()  # around the answer, and no part of it
    before_answer: str = ""
    after_answer: str = ""  # if set, every answer is framed so, and calls follow the frame,
    last: str = ""  # and this ends the reply
    closes_if_skipped: bool = False  # a reply without reasoning starts with `close`
    clues: tuple[str, ...] = ()  # in a template that puts the markers together from parts


# gpt-oss. Its replies have more forms than these, which `channels.py` reads.
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    before_answer="<|channel|>final<|message|>",
)
_SECTIONS = ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>")
THINKING_STYLES = (
    CHANNELS,
    Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        _SECTIONS,
        *_SECTIONS,
        clues=("<|open|>", "<|close|>", "<|sep|>", "think"),
    ),
    Thinking("<mm:think>", "</mm:think>", closes_if_skipped=True),
    Thinking("<think>", "</think>", ("<response>", "</response>")),
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
)


@dataclass(frozen=True)
class Tags:
    """Arguments as key and value pairs. Strings are bare, and other values are JSON."""

    before_key: str
    before_value: str
    after_value: str
    before_kind: str = ""  # after the key, where the style also states the value's type,
    kinds: tuple[tuple[str, str], ...] = ()  # and its word for each JSON type

    def after_key(self, json_type: str) -> str:
        return self.before_kind + dict(self.kinds).get(json_type, "") + self.before_value

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self.before_key
            + key
            + self.after_key(TYPES[type(value)])
            + bare(value)
            + self.after_value
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class Elements:
    """Arguments as XML elements named by their keys, at every depth, with `prefix` before each
    tag. A list's elements are named `item`, and a key whose value is null is left out."""

    prefix: str

    @property
    def before_key(self) -> str:
        return self.prefix + "<"

    def write(self, value: Any) -> str:
        if not isinstance(value, dict | list):
            return "" if value is None else bare(value)
        pairs = [("item", item) for item in value]
        if isinstance(value, dict):
            pairs = [(key, item) for key, item in value.items() if item is not None]
        return "".join(f"{self.prefix}<{k}>{self.write(v)}{self.prefix}</{k}>" for k, v in pairs)


@dataclass(frozen=True)
class CallStyle:
    """A reply's calls are `open`, the calls with `separator` between them, and `close`.

    A call is `before_call`, its name, `before_arguments`, its arguments and `after_call`; or, with
    an `arguments_key`, one JSON object between `before_call` and `after_call`.
    """

    name: str
    triggers: tuple[str, ...]  # what opens the calls: the style's own marker, then stand-ins for it
    open: str = ""
    separator: str = ""
    close: str = ""
    before_call: str = ""
    after_call: str = ""
    arguments_key: str = ""
    before_name: str = ""
    before_id: str = ""  # after the name, where the model also writes an id,
    written_id: str = ""  # and the format of that id
    before_arguments: str = ""
    tags: Tags | Elements | None = None
    id_pattern: str = ".*"  # the ids that the template accepts in past calls,
    id_format: str = "{number}"  # and how to make one from `name` and `number`

    @property
    def ends(self) -> tuple[str, ...]:
        """The markers that follow a call's arguments, from the innermost."""
        if self.tags:
            return tuple(filter(None, f"{self.after_call}\n{self.close}".split("\n")))
        return tuple(word for word in words(self.after_call + self.close) if word != "]")

    @property
    def inner_opener(self) -> str:
        """What comes last before a call's name, but for a quote."""
        return (self.before_name or self.before_call).strip().rstrip('"')

    def around_arguments(self, name: str, number: int) -> tuple[str, str]:
        if self.arguments_key:
            fields = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
            return self.before_call + fields, "}" + self.after_call
        written_id = self.before_id + self.written_id.format(number=number, place=number + 1)
        label = self.before_name + name + written_id
        return self.before_call + label + self.before_arguments, self.after_call

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return self.tags.write(arguments) if self.tags else bare(arguments)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        written = (
            self.write_arguments(arguments).join(self.around_arguments(name, number))
            for number, (name, arguments) in enumerate(calls)
        )
        return self.open + self.separator.join(written) + self.close


def bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


HERMES = CallStyle(
    "hermes",
    ("<tool_call>",),
    before_call="<tool_call>\n",
    arguments_key="arguments",
    after_call="\n</tool_call>",
    separator="\n",
)
_QWEN_CODER = replace(
    HERMES,
    name="qwen3-coder",
    arguments_key="",
    before_name="<function=",
    before_arguments=">\n",
    tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    after_call="</function>\n</tool_call>",
)
_GLM = CallStyle(
    "glm-4.7",
    ("<tool_call>",),
    before_call="<tool_call>",
    tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    after_call="</tool_call>",
)
_GLM_LINES = replace(
    _GLM,
    name="glm-4.5",
    before_arguments="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    separator="\n",
)
_DEEPSEEK = CallStyle(
    "deepseek-v3.1",
    ("<｜tool▁calls▁begin｜>",),
    open="<｜tool▁calls▁begin｜>",
    before_call="<｜tool▁call▁begin｜>",
    before_arguments="<｜tool▁sep｜>",
    after_call="<｜tool▁call▁end｜>",
    close="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    name="deepseek-v3",
    before_name="function<｜tool▁sep｜>",
    before_arguments="\n```json\n",
    after_call="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_KIMI = CallStyle(
    "kimi",
    ("<|tool_calls_section_begin|>",),
    open="<|tool_calls_section_begin|>",
    before_call="<|tool_call_begin|>",
    before_name="functions.",
    before_id=":",
    written_id="{number}",
    before_arguments="<|tool_call_argument_begin|>",
    after_call="<|tool_call_end|>",
    close="<|tool_calls_section_end|>",
    id_pattern=r"functions\..+:\d+",
    id_format="functions.{name}:{number}",
)
_MISTRAL = CallStyle(
    "mistral", ("[TOOL_CALLS]",), before_call="[TOOL_CALLS]", before_arguments="[ARGS]"
)
_NINE_CHARACTERS = "call{number:05d}"
_MISTRAL_IDS: dict[str, Any] = {"id_pattern": "[A-Za-z0-9]{9}", "id_format": _NINE_CHARACTERS}
_JSON_LIST: dict[str, Any] = {"arguments_key": "arguments", "separator": ", ", "close": "]"}
GRANITE = CallStyle(
    "granite", ("<|tool_call|>", "<tool_call>"), open="<|tool_call|>[", **_JSON_LIST
)
# No marker is needed: a reply that starts with such an object and names a tool is a call.
LLAMA = CallStyle("llama3", ("<|python_tag|>",), arguments_key="parameters", separator="; ")
_MINIMAX = CallStyle(
    "minimax",
    ("<minimax:tool_call>",),
    open="<minimax:tool_call>\n",
    before_call='<invoke name="',
    before_arguments='">\n',
    tags=Tags('<parameter name="', '">', "</parameter>\n"),
    after_call="</invoke>\n",
    close="</minimax:tool_call>",
)
_DSML = CallStyle(
    "deepseek-v4",
    ("<｜DSML｜tool_calls>",),
    open="<｜DSML｜tool_calls>\n",
    before_call='<｜DSML｜invoke name="',
    before_arguments='">\n',
    tags=Tags(
        '<｜DSML｜parameter name="',
        '">',
        "</｜DSML｜parameter>\n",
        '" string="',
        tuple((name, bare(name == "string")) for name in TYPES.values()),
    ),
    after_call="</｜DSML｜invoke>\n",
    close="</｜DSML｜tool_calls>",
)
_DSML_FUNCTIONS = replace(
    _DSML,
    name="deepseek-v3.2",
    triggers=("<｜DSML｜function_calls>",),
    open="<｜DSML｜function_calls>\n",
    close="</｜DSML｜function_calls>",
)
_KIMI_K3 = CallStyle(
    "kimi-k3",
    ("<|open|>tools<|sep|>",),
    open="<|open|>tools<|sep|>",
    before_call='<|open|>call tool="',
    before_id='" index="',
    written_id="{place}",
    before_arguments='"<|sep|>',
    tags=Tags(
        '<|open|>argument key="',
        '"<|sep|>',
        "<|close|>argument<|sep|>",
        '" type="',
        tuple((name, name.replace("integer", "number")) for name in TYPES.values()),
    ),
    after_call="<|close|>call<|sep|>",
    close="<|close|>tools<|sep|>",
)
_NAMESPACE = "]<]minimax[>["
_MINIMAX_M3 = CallStyle(
    "minimax-m3",
    (f"{_NAMESPACE}<tool_call>",),
    open=f"{_NAMESPACE}<tool_call>\n",
    before_call=f'{_NAMESPACE}<invoke name="',
    before_arguments='">',
    tags=Elements(_NAMESPACE),
    after_call=f"{_NAMESPACE}</invoke>\n",
    close=f"{_NAMESPACE}</tool_call>",
)
# A call ends the reply, so there is never a second.
CHANNEL_CALL = CallStyle(
    "channels",
    ("<|channel|>commentary to=",),
    before_call="<|channel|>commentary to=",
    before_name="functions.",
    before_arguments=" <|constrain|>json<|message|>",
)

CALL_STYLES = (
    HERMES,
    _QWEN_CODER,
    _GLM,
    _GLM_LINES,
    _DEEPSEEK,
    _DEEPSEEK_FENCED,
    _DSML_FUNCTIONS,
    _DSML,
    _KIMI,
    _KIMI_K3,
    _MINIMAX,
    _MINIMAX_M3,
    _MISTRAL,
    replace(
        _MISTRAL,
        name="mistral-ids",
        before_id="[CALL_ID]",
        written_id=_NINE_CHARACTERS,
        **_MISTRAL_IDS,
    ),
    CallStyle(
        "mistral-nemo", ("[TOOL_CALLS]",), open="[TOOL_CALLS][", **_JSON_LIST, **_MISTRAL_IDS
    ),
    GRANITE,
    LLAMA,
)
