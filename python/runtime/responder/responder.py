"""From a task to prompt tokens, and into the engine."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from runtime.engine import Constraint, ContextError, Engine, Request, Sampling
from runtime.engine.inputs import Inputs
from runtime.engine.sampling import overlay
from runtime.engine.sampling.logprobs import score
from runtime.graph.weight import Floats
from runtime.responder.budget import ReasoningBudget
from runtime.responder.generation import Generation, PlainParser
from runtime.responder.reply import Reply
from runtime.responder.task import Chat, Prompt, Task
from runtime.text import ChatTemplate, ReplyParser, Tokenizer, constrain
from runtime.text.tools import Tools

_SLOW_CHARACTERS = 1 << 20  # about a second of tokenizing
_SLICE = 1 << 16


@dataclass(frozen=True)
class Responder:
    """A loaded model. Safe to share between threads."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: Sampling
    variables: Mapping[str, Any]  # for the template, under each request's own
    inputs: Inputs = field(default_factory=Inputs)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self.engine.backend.context

    def encode(self, prompt: Chat | str) -> list[int]:
        """A plain text has no template, so its author writes the control markers."""
        if isinstance(prompt, str):
            self._refuse_if_hopeless(prompt)
            return self.tokenizer.encode(prompt, parse_special=True)
        if isinstance(prompt.messages, Sized) and (count := len(prompt.messages)) > self.context:
            raise ContextError(
                f"the prompt has {count} messages, but the context holds {self.context} tokens"
            )
        return self.template.encode(
            prompt.messages,
            tools=prompt.offered_tools,
            add_generation_prompt=prompt.add_generation_prompt,
            continue_last=prompt.continue_last,
            variables={**self.variables, **prompt.variables},
            check_length=self._refuse_if_hopeless,
        )

    def start(self, task: Task) -> Generation:
        """Queues the task, or raises ValueError or QueueFullError before any work."""
        return self.start_all([task])[0]

    def start_all(self, tasks: Iterable[Task], choices: int = 1) -> list[Generation]:
        """Queues `choices` replies to each task, or else none at all."""
        requests = [(task, self._request(task)) for task in tasks]
        with ExitStack() as on_failure:
            generations = [
                on_failure.enter_context(self._submit(task, request, choice))
                for task, request in requests
                for choice in range(choices)
            ]
            on_failure.pop_all()
        return generations

    def logits(self, prompt: Prompt, adapter: str | bool) -> Floats:
        def keep(start: int, rows: Floats) -> None:
            result[start : start + len(rows)] = rows

        request = self._request(Task(prompt, Sampling(max_tokens=0), adapter=adapter))
        result = np.empty((len(request.prompt), self.engine.backend.vocab_size), np.float32)
        job = self.engine.submit(replace(request, on_prompt_logits=keep))
        try:
            while not self.engine.read(job).finish_reason:
                pass
        finally:
            self.engine.cancel(job)
        return result

    def _request(self, task: Task) -> Request:
        """What all of a task's choices have in common, checked."""
        if stray := [t for t in task.stop_tokens if not 0 <= t < self.tokenizer.vocab_size]:
            raise ValueError(f"the stop token {stray[0]} is outside the vocabulary")
        tokens, embeddings = self._read(task.prompt)
        fields = self.inputs.request_fields(task.adapter, embeddings)
        if task.partition:
            fields["scope"] += f" partition {task.partition}"
        request = Request(
            tokens,
            overlay(self.defaults, task.sampling),
            stop_tokens=task.stop_tokens.union(
                () if task.ignore_eos else self.tokenizer.stop_tokens
            ),
            logit_bias=task.logit_bias,
            top_logprobs=task.top_logprobs,
            **fields,
        )
        request.check(self.engine.backend.vocab_size, self.context)
        return request

    def _read(self, prompt: object) -> tuple[list[int], Floats | None]:
        """Token ids, or else embeddings and their stand-ins."""
        if isinstance(prompt, Chat | str):
            return self.encode(prompt), None
        if isinstance(prompt, np.ndarray) and prompt.ndim > 1 and prompt.dtype.kind == "f":
            embeddings = self.inputs.copy_of(prompt, self.context)
            return [0] * len(embeddings), embeddings
        if isinstance(prompt, Sequence | np.ndarray) and not isinstance(prompt, bytes):
            return list(prompt), None
        kind = type(prompt).__name__
        raise ValueError(f"a prompt is text, token ids or a NumPy array of embeddings, not {kind}")

    def _submit(self, task: Task, request: Request, choice: int) -> Generation:
        reply, sampling = Reply(list(request.prompt)), request.sampling
        chat = task.prompt if isinstance(task.prompt, Chat) else None
        if sampling.seed is not None:  # or a prompt's choices would all be the same
            sampling = replace(sampling, seed=sampling.seed + choice)

        def score_rows(start: int, logits: Floats) -> None:
            for row, token in zip(logits, reply.prompt[start + 1 :], strict=False):
                reply.prompt_logprobs.append(score(row, token, task.top_logprobs or 0))

        constraint = self._constraint(task, chat, reply.prompt)
        if (budget := task.reasoning_budget) is not None and self.template.thinking:
            constraint = ReasoningBudget(
                budget, self.tokenizer, self.template, reply.prompt, constraint
            )
        request = replace(
            request,
            sampling=sampling,
            constraint=constraint,
            on_prompt_logits=score_rows if task.score_prompt else None,
        )
        stops = sampling.stop or ()
        parser: ReplyParser | PlainParser = (
            ReplyParser(self.tokenizer, self.template, reply.prompt, chat.offered_tools, stops)
            if chat
            else PlainParser(self.tokenizer, stops)
        )
        parallel_calls = not chat or chat.tool_use.parallel
        return Generation(reply, self.engine, self.engine.submit(request), parser, parallel_calls)

    def _constraint(self, task: Task, chat: Chat | None, tokens: list[int]) -> Constraint | None:
        if task.ignore_eos:
            strict = chat and Tools(chat.offered_tools).strict
            if task.answer_format or strict or (chat and chat.tool_use.force):
                raise ValueError(
                    "ignore_eos cannot be combined with a format, a strict tool or a required call"
                )
            return None
        if chat is None:
            return constrain(self.tokenizer, answer=task.answer_format)
        return constrain(
            self.tokenizer,
            self.template,
            tokens,
            answer=task.answer_format,
            tools=chat.offered_tools,
            force=chat.tool_use.force,
            parallel=chat.tool_use.parallel,
        )

    def _refuse_if_hopeless(self, text: str) -> None:
        """Counts a huge text in slices, to give up long before its end."""
        if len(text) < _SLOW_CHARACTERS:
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], parse_special=True))
            if count > 2 * self.context:  # cuts add a few tokens, but nowhere near double them
                estimate = count * len(text) // min(len(text), start + _SLICE)
                raise ContextError(
                    f"the prompt has about {estimate} tokens, but the context holds {self.context}"
                )
