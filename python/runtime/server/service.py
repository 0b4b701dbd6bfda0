"""Starts tasks on the model, once there is one."""

from collections.abc import Sequence
from dataclasses import replace

from runtime.responder import Generation, Responder
from runtime.server.api import GenerationBody
from runtime.server.errors import ApiError
from runtime.server.exchange import Choice, Exchange
from runtime.server.guard import cache_partition
from runtime.server.stored import StoredItems

MAX_CHOICES = 128


class Service:
    """`start` blocks, so it is not for the event loop."""

    def __init__(self) -> None:
        self._responder: Responder | None = None
        self._stored = StoredItems()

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

    def name_for(self, model: str) -> str:
        """A name that is no adapter's means the base model."""
        return model if model in self.responder.inputs.adapters else self.responder.name

    def start(self, body: GenerationBody, key: str | None) -> Exchange:
        """Queues every choice, or none. The caller must read them out, or cancel them."""
        partition = cache_partition(key, body.cache_salt)
        body.use(replace(self._stored, partition=partition))
        tasks, choices_per_prompt, model = body.tasks(), body.choices_per_prompt, body.model
        if (count := len(tasks) * choices_per_prompt) > MAX_CHOICES:
            raise ValueError(f"the request asks for {count} choices; the limit is {MAX_CHOICES}")
        responder = self.responder
        adapter = model in responder.inputs.adapters and model
        tasks = [replace(task, adapter=adapter, partition=partition) for task in tasks]
        return self.exchange(body, responder.start_all(tasks, choices_per_prompt))

    def exchange(self, body: GenerationBody, generations: Sequence[Generation] = ()) -> Exchange:
        choices = [Choice(index, generation) for index, generation in enumerate(generations)]
        name, tokenizer = self.name_for(body.model), self.responder.tokenizer
        return Exchange(name, tokenizer, choices, body.choices_per_prompt)
