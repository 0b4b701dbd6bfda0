"""The Python API."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from runtime.engine import Request, Sampling
from runtime.graph.weight import Floats
from runtime.loader import Loader, PathLike
from runtime.responder import Generation, Messages
from runtime.text import Answer, Tokenizer

Prompt = str | Sequence[int] | NDArray[np.floating[Any]]  # text, token ids or embeddings


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    tokens: list[int]  # of the reasoning and the text, without the end token
    finish_reason: str  # "stop" or "length"
    cached_tokens: int  # prompt tokens that were not computed again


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
        return _finish(self._start(messages, sampling, adapter, chat=True))

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | bool = True
    ) -> Reply:
        """What follows a text, token ids or `[tokens, width]` embeddings, with no template."""
        return _finish(self._start(prompt, sampling, adapter, chat=False))

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
    ) -> Iterator[str]:
        """The text of `generate`, or for messages of `chat`, piece by piece."""
        chat = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
        with self._start(prompt, sampling, adapter, chat) as generation:
            while not generation.finish_reason:
                yield from (e.text for e in generation.read().events if isinstance(e, Answer))

    def logits(self, tokens: Prompt, *, adapter: str | bool = True) -> Floats:
        """A `[len(tokens), vocabulary]` array: row `i` scores the token after `tokens[i]`."""
        engine, (prompt, embeddings) = self._responder.engine, self._read(tokens)

        def keep(start: int, rows: Floats) -> None:
            result[start : start + len(rows)] = rows

        fields = self._responder.inputs.request_fields(adapter, embeddings)
        request = Request(prompt, Sampling(max_tokens=0), on_prompt_logits=keep, **fields)
        request.check(engine.backend.vocab_size, engine.backend.context)  # before the array
        result = np.empty((len(prompt), engine.backend.vocab_size), np.float32)
        job = engine.submit(request)
        try:
            while not engine.read(job).finish_reason:
                pass
        finally:
            engine.cancel(job)
        return result

    def close(self) -> None:
        """Frees the weights, the cache and the threads. Calls in progress raise ValueError."""
        self._responder.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, prompt: object) -> tuple[list[int], Floats | None]:
        """Token ids, or else embeddings and their stand-ins."""
        responder = self._responder
        if isinstance(prompt, str):
            return responder.encode_text(prompt), None
        if isinstance(prompt, np.ndarray) and prompt.ndim > 1 and prompt.dtype.kind == "f":
            embeddings = responder.inputs.copy_of(prompt, responder.engine.backend.context)
            return [0] * len(embeddings), embeddings
        if isinstance(prompt, Sequence | np.ndarray) and not isinstance(prompt, bytes):
            return list(prompt), None
        kind = type(prompt).__name__
        raise ValueError(f"a prompt is text, token ids or a NumPy array of embeddings, not {kind}")

    def _start(
        self, prompt: Any, sampling: Sampling | None, adapter: str | bool, chat: bool
    ) -> Generation:
        tokens, embeddings = (
            (self._responder.encode_chat(prompt), None) if chat else self._read(prompt)
        )
        if not isinstance(sampling, Sampling | None):
            raise ValueError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        return self._responder.start(
            tokens, sampling or Sampling(), chat=chat, adapter=adapter, embeddings=embeddings
        )


def _finish(generation: Generation) -> Reply:
    with generation:
        while not (reason := generation.finish_reason):
            generation.read()
    cached = generation.latest.cached_tokens
    return Reply(generation.text, generation.reasoning, generation.tokens, reason, cached)
