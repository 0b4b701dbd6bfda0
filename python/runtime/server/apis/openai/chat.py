"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import Field

from runtime.engine import Token
from runtime.responder import Chat, Piece, Task
from runtime.server.api import Writer
from runtime.server.apis.openai.choices import ChoicesBody, ChoicesWriter, TopCount, finite
from runtime.server.apis.options import TemplateFields, ToolMode, tool_use
from runtime.server.bodies import Items
from runtime.server.exchange import Choice, Exchange
from runtime.text import Answer, CallArguments, CallStart, Event, Reasoning
from runtime.text.messages import Json


class ChatBody(ChoicesBody, TemplateFields):
    messages: Items[Json]
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: ToolMode | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    functions: Items[Json] = Field(default_factory=list)
    modalities: Items[Literal["text"]] = Field(default_factory=list)

    def tasks(self) -> list[Task]:
        if self.functions:
            raise ValueError("functions is not supported; send tools")
        use = tool_use(self.tool_choice, self.parallel_tool_calls)
        chat = Chat(self.messages, self.tools, use, self.variables(effort=self.reasoning_effort))
        return [self.task_for(chat, self.top_logprobs if self.logprobs else None)]

    def writer(self, exchange: Exchange) -> Writer:
        return _ChatWriter(exchange, self)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, body: ChatBody) -> None:
        super().__init__(exchange, body)
        self._with_logprobs = body.logprobs

    def whole_choice(self, choice: Choice) -> Json:
        reply = choice.reply
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reasoning := reply.reasoning:
            message["reasoning_content"] = reasoning
        if calls := [_call(b.call_id, b.name, b.text) for b in reply.calls]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {
            "index": choice.index,
            "message": message,
            "logprobs": self._logprobs(reply.scored_tokens),
            "finish_reason": choice.reply.ending,
        }

    def opening(self) -> Iterator[str]:
        for choice in self.exchange.choices:
            yield self._chunk(choice, {"role": "assistant", "content": ""})

    def update(self, choice: Choice, piece: Piece) -> Iterator[str]:
        deltas = [_delta(event) for event in piece.events]
        logprobs = self._logprobs(piece.tokens) if piece.tokens else None
        for delta in deltas or ([{}] if logprobs else []):
            yield self._chunk(choice, delta, logprobs=logprobs)
            logprobs = None
        if choice.reply.ending:
            yield self._chunk(choice, {}, finish_reason=choice.reply.ending)

    def _chunk(self, choice: Choice, delta: Json, **fields: object) -> str:
        blank = {"logprobs": None, "finish_reason": None}
        return self.chunk({"index": choice.index, "delta": delta, **blank, **fields})

    def _logprobs(self, tokens: Iterable[Token]) -> Json | None:
        if not self._with_logprobs:
            return None
        content = [
            {
                **self._entry(token.id, scores.chosen),
                "top_logprobs": [self._entry(*rival) for rival in scores.top.items()],
            }
            for token in tokens
            if (scores := token.logprobs)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self.spell(token)
        return {"token": text, "bytes": list(data), "logprob": finite(logprob)}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(event: Event) -> Json:
    match event:
        case Answer(text):
            return {"content": text}
        case Reasoning(text):
            return {"reasoning_content": text}
        case CallStart(index, call_id, name):
            return {"tool_calls": [{"index": index, **_call(call_id, name, "")}]}
        case CallArguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
