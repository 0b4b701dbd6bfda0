"""The Python API."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from runtime.engine import Sampling
from runtime.graph.weight import Floats
from runtime.loader import Loader, PathLike
from runtime.responder import Chat, Generation, Messages, Prompt, Reply, Task
from runtime.text import Answer, Tokenizer


class LLM:
    """A loaded model. Calls from several threads run together, in shared steps.

    A call's `adapter` is the name of one that `lora` loaded, True for the first or False for none.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        hf: str | None = None,
        offline: bool = False,
        quantize: str | None = None,
        lora: PathLike | Sequence[PathLike] | None = None,
        device: str = "auto",
        gpu_memory: float | None = None,
        threads: int | None = None,
        tensor_parallel: int | None = None,
        context: int | None = None,
        max_model_len: int | None = None,
        chunk: int | None = None,
        kv_type: str = "f16",
        deterministic: bool = False,
        speculate: str | None = None,
        model_draft: PathLike | None = None,
        disk_cache: float = 0,
        chat_template_file: PathLike | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Raises ModelError for a model that cannot be loaded, and ValueError for a bad option."""
        loader = Loader(**{name: value for name, value in locals().items() if name != "self"})
        # The caller's own threads bound this queue.
        self._responder = loader.responder(max_queue=sys.maxsize)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._responder.tokenizer

    def chat(
        self, messages: Messages, sampling: Sampling | None = None, *, adapter: str | bool = True
    ) -> Reply:
        """The next assistant message, through the model's chat template."""
        return self._start(Chat(messages), sampling, adapter).read_all()

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | bool = True
    ) -> Reply:
        """What follows a text, token ids or `[tokens, width]` embeddings, with no template."""
        return self._start(prompt, sampling, adapter).read_all()

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
    ) -> Iterator[str]:
        """The text of `generate`, or for messages of `chat`, piece by piece."""
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            given = Chat(given)
        with self._start(given, sampling, adapter) as generation:
            while not generation.reply.finish_reason:
                yield from (e.text for e in generation.read().events if isinstance(e, Answer))

    def logits(self, tokens: Prompt, *, adapter: str | bool = True) -> Floats:
        """A `[len(tokens), vocabulary]` array: row `i` scores the token after `tokens[i]`."""
        return self._responder.logits(tokens, adapter)

    def close(self) -> None:
        """Frees the weights, the cache and the threads. Calls in progress raise ValueError."""
        self._responder.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, prompt: Prompt, sampling: Sampling | None, adapter: str | bool) -> Generation:
        if not isinstance(sampling, Sampling | None):
            raise ValueError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        return self._responder.start(Task(prompt, sampling or Sampling(), adapter=adapter))
