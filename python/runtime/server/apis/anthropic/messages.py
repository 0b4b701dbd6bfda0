"""Anthropic's /v1/messages and its count_tokens."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from runtime.responder import NO_TOOLS, Block, Chat, Piece, Task, ToolUse
from runtime.server.api import BlockWriter, Writer
from runtime.server.apis.anthropic.blocks import (
    SIGNATURE,
    Turn,
    read_system,
    read_turns,
    write_block,
)
from runtime.server.apis.anthropic.tools import Toolbox
from runtime.server.apis.options import SampledBody, TemplateFields
from runtime.server.bodies import Fields, Items
from runtime.server.errors import ApiError
from runtime.server.exchange import Choice, Exchange, new_id
from runtime.server.service import Service
from runtime.text.messages import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def tool_use(self) -> ToolUse:
        if self.type != "tool":
            only = NO_TOOLS if self.type == "none" else None
            return ToolUse(self.type == "any", not self.disable_parallel_tool_use, only)
        if not self.name:
            raise ValueError("a tool_choice of type tool needs a name")
        return ToolUse(force=self.name)


class _Thinking(Fields):
    type: str


class _OutputConfig(Fields):
    format: Json | None = None


class CountBody(TemplateFields):
    messages: Items[Turn] = Field(min_length=1)
    system: str | Items[Json] = ""
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()

    def chat(self) -> Chat:
        toolbox = Toolbox(self.tools)
        messages = read_system(self.system) + read_turns(self.messages, toolbox)
        toolbox.load(self.tool_choice.name)
        last = messages[-1] if messages else {}
        return Chat(
            messages,
            toolbox.offered,
            self.tool_choice.tool_use(),
            self.variables(effort_switches=False),
            continue_last=last.get("role") == "assistant" and not last["tool_calls"],
        )

    def answer(self, service: Service) -> Json:
        return {"input_tokens": len(service.responder.encode(self.chat()))}


class MessagesBody(CountBody, SampledBody):
    output_format: Json | None = None

    def tasks(self) -> list[Task]:
        formats = {"output_config.format": self.output_config.format}
        return [self.task_for(self.chat(), output_format=self.output_format, **formats)]

    def writer(self, exchange: Exchange) -> Writer:
        return _MessageWriter(exchange)


class _MessageWriter(BlockWriter):
    _started = False

    def whole(self) -> Json:
        content = [write_block(block) for block in self.reply.blocks]
        return {**self._empty_message(), "content": content, **self._stop()}

    def update(self, choice: Choice, piece: Piece) -> Iterator[str]:
        if not self._started:  # not in `opening`, since its usage says how much was cached
            self._started = True
            yield self.event("message_start", message=self._empty_message())
        yield from super().update(choice, piece)

    def keep_alive(self) -> str:
        return self.event("ping")

    def open_block(self, index: int, block: Block) -> Iterator[str]:
        empty = write_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield self.event("content_block_start", index=index, content_block=empty)

    def extend_block(self, index: int, block: Block, text: str) -> str:
        kind, key = _DELTAS[block.kind]
        return self.event("content_block_delta", index=index, delta={"type": kind, key: text})

    def close_block(self, index: int, block: Block, cut_off: bool) -> Iterator[str]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield self.event("content_block_delta", index=index, delta=delta)
        yield self.event("content_block_stop", index=index)

    def closing(self) -> Iterator[str]:
        yield self.event("message_delta", delta=self._stop(), usage=self._usage())
        yield self.event("message_stop")

    def failure(self, error: ApiError) -> str:
        return self.event("error", error=error.for_anthropic()["error"])

    def _empty_message(self) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.exchange.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        ending = self.reply.ending or "stop"
        stop = self.reply.stop_string if ending == "stop" else None
        reason = "stop_sequence" if stop else _STOP_REASONS[ending]
        if ending == "length" and self.reply.filled_context:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """In this API, the input does not include what was cached."""
        usage = self.exchange.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }
