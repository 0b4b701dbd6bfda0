"""From a task to prompt tokens, and into the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from runtime.engine import Constraint, ContextError, Engine, Request, Sampling
from runtime.engine.inputs import Inputs
from runtime.engine.sampling import overlay
from runtime.engine.sampling.logprobs import score
from runtime.graph.weight import Floats
from runtime.responder.budget import ReasoningBudget
from runtime.responder.embedding import pooler
from runtime.responder.generation import Generation, PlainParser
from runtime.responder.inline import InlineReasoning
from runtime.responder.reply import Reply
from runtime.responder.special import SpecialTokens
from runtime.responder.task import Chat, Prompt, Task
from runtime.responder.thinking import overlay_variables
from runtime.responder.turns import TurnFinder
from runtime.text import AnswerFormat, ChatTemplate, ReplyParser, Tokenizer, constrain
from runtime.text.templates.template import Opening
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
    special: SpecialTokens = field(default_factory=SpecialTokens)
    pooling: str | None = None  # None if the model was not loaded for embeddings
    reasoning_format: str = "auto"
    file_name: str = ""
    turns: TurnFinder = field(default_factory=TurnFinder)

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
        variables = overlay_variables(self.variables, prompt.variables)
        tokens = self.template.encode(
            prompt.messages,
            tools=prompt.offered_tools,
            add_generation_prompt=prompt.add_generation_prompt,
            continue_last=prompt.continue_last,
            variables=variables,
            check_length=self._refuse_if_hopeless,
        )
        # Some templates have no switch, and always open the reasoning.
        thinking, off = self.template.thinking, variables.get("enable_thinking") is False
        if thinking and off and self.template.opening(tokens) is Opening.IN_REASONING:
            tokens += self.tokenizer.encode(thinking.close, add_bos=False, parse_special=True)
        return tokens

    def encode_parts(
        self, parts: Iterable[str | int], add_bos: bool | None = None, parse_special: bool = True
    ) -> list[int]:
        """Texts and token ids in a row. Only a text at the start can bring BOS."""
        tokens: list[int] = []
        for index, part in enumerate(parts):
            if index and part == "":
                continue
            if isinstance(part, str):
                self._refuse_if_hopeless(part)
                tokens += self.tokenizer.encode(part, False if index else add_bos, parse_special)
            else:
                tokens.append(part)
            if len(tokens) > 2 * self.context:
                raise ContextError(
                    f"the prompt has {len(tokens)} tokens or more, "
                    f"but the context holds {self.context}"
                )
        return tokens

    def spell(self, token: int) -> bytes:
        """An output layer may be padded past the vocabulary."""
        return self.tokenizer.token_bytes(token) if token < self.tokenizer.vocab_size else b""

    def start(self, task: Task) -> Generation:
        """Queues the task, or raises ValueError or QueueFullError before any work."""
        return self.start_all([task])[0]

    def start_all(self, tasks: Iterable[Task], choices: int = 1) -> list[Generation]:
        """Queues `choices` replies to each task, or else none at all."""
        requests = [(task, self._request(task)) for task in tasks]
        generations: list[Generation] = []
        with ExitStack() as on_failure:
            for task, request in requests:
                for choice in range(choices):
                    # Clients send more texts to embed at once than the queue has places.
                    started = self._submit(task, request, choice, task.embed and bool(generations))
                    generations.append(on_failure.enter_context(started))
            on_failure.pop_all()
        return generations

    def run_all(self, tasks: Iterable[Task], on_done: Callable[[int], None]) -> list[Reply]:
        """Any number, of which enough run to fill the steps. No work starts if one is bad.

        `on_done` hears how many have ended.
        """
        pending = iter([(task, self._request(task)) for task in tasks])
        replies: list[Reply] = []
        running: list[Generation] = []
        try:
            while True:
                for task, request in islice(pending, self.engine.max_sequences - len(running)):
                    running.append(self._submit(task, request))
                    replies.append(running[-1].reply)
                on_done(len(replies) - len(running))
                if not running:
                    return replies
                Generation.read_any(running)
                running = [one for one in running if not one.reply.finish_reason]
        finally:
            for one in running:
                one.cancel()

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
        if self.engine.backend.state_count and isinstance(task.prompt, Chat):
            fields["turns"] = tuple(self.turns.find(task.prompt, tokens, self.encode))
        if task.partition:
            fields["scope"] += f" partition {task.partition}"
        sampling = overlay(self.defaults, task.sampling)
        if task.embed:
            if not self.pooling:
                raise ValueError(
                    "the model was not loaded for embeddings; add --embeddings (embeddings=True)"
                )
            sampling = Sampling(max_tokens=0)
            if isinstance(task.prompt, str):
                tokens = self.special.ended(tokens)
        request = Request(
            tokens,
            sampling,
            stop_tokens=task.stop_tokens.union(
                () if sampling.ignore_eos else self.tokenizer.stop_tokens
            ),
            logit_bias=dict(sampling.logit_bias or {}),
            top_logprobs=sampling.logprobs,
            score_candidates=task.score_candidates,
            spell=self.spell,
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

    def _submit(
        self, task: Task, request: Request, choice: int = 0, has_place: bool = False
    ) -> Generation:
        reply, sampling = Reply(list(request.prompt), spell=self.spell), request.sampling
        chat = task.prompt if isinstance(task.prompt, Chat) else None
        if sampling.seed is not None:  # or a prompt's choices would all be the same
            sampling = replace(sampling, seed=sampling.seed + choice)

        def score_rows(start: int, logits: Floats) -> None:
            for row, token in zip(logits, reply.prompt[start + 1 :], strict=False):
                reply.prompt_logprobs.append(score(row, token, sampling.logprobs or 0))

        constraint = self._constraint(task, sampling, reply.prompt)
        if sampling.reasoning_budget not in (None, -1) and self.template.thinking:
            constraint = ReasoningBudget(
                sampling.reasoning_budget or 0,
                self.tokenizer,
                self.template,
                reply.prompt,
                constraint,
                sampling.reasoning_budget_message or "",
            )
        if task.embed:
            first = len(reply.prompt) - 1 if self.pooling == "last" else 0
            request = replace(request, on_hidden=pooler(self.pooling, reply), first_hidden=first)
        request = replace(
            request,
            sampling=sampling,
            constraint=constraint,
            on_prompt_logits=score_rows if task.score_prompt else None,
        )
        stops = sampling.stop or ()
        parser: ReplyParser | PlainParser | InlineReasoning = PlainParser(self.tokenizer, stops)
        if chat:
            tools, thinking = chat.offered_tools, self.template.thinking
            parser = ReplyParser(self.tokenizer, self.template, reply.prompt, tools, stops)
            if thinking and self.reasoning_format in ("none", "deepseek-legacy"):
                parser = InlineReasoning(parser, thinking, self.reasoning_format != "none")
        job = self.engine.submit(request, has_place=has_place)
        return Generation(reply, self.engine, job, parser, not chat or chat.tool_use.parallel)

    def _constraint(self, task: Task, sampling: Sampling, tokens: list[int]) -> Constraint | None:
        chat = task.prompt if isinstance(task.prompt, Chat) else None
        own = AnswerFormat(
            schema=sampling.json_schema, regex=sampling.regex, grammar=sampling.grammar
        )
        answer = task.answer_format or (None if own == AnswerFormat() else own)
        if sampling.ignore_eos:
            strict = chat and Tools(chat.offered_tools).strict
            if answer or strict or (chat and chat.tool_use.force):
                raise ValueError(
                    "ignore_eos cannot be combined with a format, a strict tool or a required call"
                )
            return None
        if chat is None:
            return constrain(self.tokenizer, answer=answer)
        return constrain(
            self.tokenizer,
            self.template,
            tokens,
            answer=answer,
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
