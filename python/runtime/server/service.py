"""Starts tasks on the model, once there is one."""

from dataclasses import replace

from runtime.engine.sampling import overlay
from runtime.responder import Responder
from runtime.server.errors import ApiError
from runtime.server.reply import Choice, Reply
from runtime.server.task import Chat, Prompt, Task
from runtime.text import Constraint

MAX_CHOICES = 128


class Service:
    """`encode` and `start` block, so they are not for the event loop."""

    def __init__(self) -> None:
        self._responder: Responder | None = None

    def open(self, responder: Responder) -> None:
        self._responder = responder

    @property
    def ready(self) -> bool:
        return self._responder is not None

    @property
    def responder(self) -> Responder:
        if self._responder is None:
            raise ApiError(503, "the model is loading")
        return self._responder

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Chat):
            return self.responder.encode_chat(
                prompt.messages,
                tools=prompt.offered_tools,
                continue_last=prompt.continue_last,
                variables=prompt.variables,
            )
        return self.responder.encode_text(prompt) if isinstance(prompt, str) else prompt

    def name_for(self, model: str) -> str:
        """A name that is no adapter's means the base model."""
        return model if model in self.responder.inputs.adapters else self.responder.name

    def start(self, task: Task, model: str) -> Reply:
        """Queues every choice, or none. The caller must read the reply out, or cancel it."""
        if (count := len(task.prompts) * task.choices) > MAX_CHOICES:
            raise ValueError(f"the request asks for {count} choices; the limit is {MAX_CHOICES}")
        encoded = [self.encode(prompt) for prompt in task.prompts]
        reply = Reply(self.name_for(model), self.responder.tokenizer, task.choices)
        try:
            for prompt, tokens in zip(task.prompts, encoded, strict=True):
                chat = prompt if isinstance(prompt, Chat) else None
                for _ in range(task.choices):
                    reply.choices.append(
                        self._start_choice(task, model, chat, tokens, len(reply.choices))
                    )
        except BaseException:
            reply.cancel()
            raise
        return reply

    def _start_choice(
        self, task: Task, model: str, chat: Chat | None, tokens: list[int], index: int
    ) -> Choice:
        sampling = overlay(self.responder.defaults, task.sampling)
        if sampling.seed is not None:  # or a prompt's choices would all be the same
            sampling = replace(sampling, seed=sampling.seed + index % task.choices)
        generation = self.responder.start(
            tokens,
            sampling,
            chat=chat is not None,
            tools=chat.offered_tools if chat else None,
            parallel_calls=not chat or chat.tool_use.parallel,
            constraint=self._constraint(task, chat, tokens),
            logit_bias=task.logit_bias,
            top_logprobs=task.top_logprobs,
            score_prompt=task.score_prompt,
            ignore_eos=task.ignore_eos,
            adapter=model in self.responder.inputs.adapters and model,
        )
        return Choice(index, tokens, generation)

    def _constraint(self, task: Task, chat: Chat | None, tokens: list[int]) -> Constraint | None:
        if task.schema is None and task.regex is None and not (chat and chat.tool_use.force):
            return None
        if task.ignore_eos:
            raise ValueError("ignore_eos cannot be combined with a format or a required tool call")
        tokenizer = self.responder.tokenizer
        if chat is None:
            return Constraint(tokenizer, schema=task.schema, regex=task.regex)
        return Constraint(
            tokenizer,
            self.responder.template,
            tokens,
            schema=task.schema,
            regex=task.regex,
            tools=chat.offered_tools,
            force=chat.tool_use.force,
            parallel=chat.tool_use.parallel,
        )
