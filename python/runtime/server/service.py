"""Starts tasks on the model, once there is one."""

from collections.abc import Sequence
from dataclasses import replace

from runtime.graph.backend import LOADING_EXPERTS, load_state
from runtime.responder import Generation, Responder
from runtime.server.api import GenerationBody, Options, Setting
from runtime.server.errors import ApiError
from runtime.server.exchange import Choice, Exchange
from runtime.server.guard import cache_partition
from runtime.server.stored import StoredItems


class Service:
    """`start` blocks, so it is not for the event loop."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()
        self._responder: Responder | None = None
        self._adapter: str | None = None
        self._stored = StoredItems()
        self._progress: tuple[str, int, int] | None = None

    def note_progress(self, label: str, done: int, total: int) -> None:
        """Of the work before `open`."""
        self._progress = label, done, total

    @property
    def loading(self) -> dict[str, object] | None:
        """What is being loaded and how far that has come, until all is."""
        progress = self._progress
        if self._responder:
            progress = (LOADING_EXPERTS, *load_state(self._responder.engine.backend)[:2])
        if progress and progress[1] < progress[2]:
            return {"stage": progress[0], "percent": 100 * progress[1] // progress[2]}
        return None

    def open(self, responder: Responder, adapter: str | None = None) -> None:
        """`adapter` is for the requests that name neither an adapter nor the model."""
        self._adapter, self._responder = adapter, responder

    @property
    def ready(self) -> bool:
        return self._responder is not None

    @property
    def responder(self) -> Responder:
        if self._responder is None:
            raise ApiError(503, "the model is loading")
        return self._responder

    @property
    def names(self) -> list[str]:
        """Of the model and its adapters, the default first."""
        names = [self.responder.name, *self.responder.inputs.adapters]
        return sorted(names, key=lambda name: name != self._adapter)

    def name_for(self, model: str) -> str:
        """Any other name means the default."""
        return model if model in (names := self.names) else names[0]

    def admit(self, body: GenerationBody, key: str | None) -> str:
        """Gives the body its setting, and returns the partition of the caches that it may use."""
        partition = cache_partition(key, body.cache_salt)
        body.use(Setting(self.responder, replace(self._stored, partition=partition), self.options))
        return partition

    def start(self, body: GenerationBody, key: str | None) -> Exchange:
        """Queues every choice, or none. The caller must read them out, or cancel them."""
        partition = self.admit(body, key)
        tasks, choices_per_prompt = body.tasks(), body.choices_per_prompt
        if (count := len(tasks) * choices_per_prompt) > (most := body.max_choices):
            raise ValueError(f"the request asks for {count} choices; the limit is {most}")
        responder, model = self.responder, self.name_for(body.model)
        adapter = model in responder.inputs.adapters and model
        tasks = [replace(task, adapter=adapter, partition=partition) for task in tasks]
        return self.exchange(body, responder.start_all(tasks, choices_per_prompt))

    def exchange(self, body: GenerationBody, generations: Sequence[Generation] = ()) -> Exchange:
        choices = [Choice(index, generation) for index, generation in enumerate(generations)]
        name, tokenizer = self.name_for(body.model), self.responder.tokenizer
        return Exchange(name, tokenizer, choices, body.choices_per_prompt)
