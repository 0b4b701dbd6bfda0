"""The Python API."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np

from runtime.engine import Sampling
from runtime.graph.backend import MAX_SEQUENCES
from runtime.graph.weight import Floats
from runtime.loader import Loader, PathLike
from runtime.progress import progress_bars
from runtime.responder import NO_TOOLS, Chat, Messages, Prompt, Reply, Task, ToolUse
from runtime.responder.embedding import normalised
from runtime.text import Answer, Tokenizer


class ChatOptions(TypedDict, total=False):
    """As the fields of the same names in chat completions."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]  # auto, none, required, or one tool
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


class LLM:
    """A loaded model. Calls from several threads run together, in shared steps.

    A call's `adapter` is the name of one that `lora` loaded, True for the first or False for none.
    A list of prompts runs as a batch, with a bar on a terminal unless `progress` is False.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        hf: str | None = None,
        offline: bool = False,
        quantize: str | None = None,
        lora: PathLike | Sequence[PathLike] | None = None,
        override_kv: Mapping[str, Any] | None = None,
        rope_scaling: str | None = None,
        rope_scale: float | None = None,
        rope_freq_base: float | None = None,
        yarn_orig_ctx: int | None = None,
        embeddings: bool = False,
        pooling: str | None = None,
        device: str = "auto",
        memory: float | None = None,
        gpu_memory: float | None = None,
        threads: int | None = None,
        tensor_parallel: int | None = None,
        context: int | None = None,
        max_model_len: int | None = None,
        max_sequences: int = MAX_SEQUENCES,
        chunk: int | None = None,
        kv_type: str = "f16",
        deterministic: bool = False,
        all_rows: bool = False,
        speculate: str | None = None,
        model_draft: PathLike | None = None,
        disk_cache: float = 0,
        reasoning_format: str = "auto",
        chat_template: str | None = None,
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

    @overload
    def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
        **options: Unpack[ChatOptions],
    ) -> Reply: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]: ...
    def chat(
        self,
        messages: Any,
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Reply | list[Reply]:
        """The next assistant message, through the model's chat template."""
        if _starts_with(messages, list | tuple):
            chats = [_chat(one, options) for one in messages]
            return self._run_all([_task(chat, sampling, adapter) for chat in chats], progress)
        return self._responder.start(_task(_chat(messages, options), sampling, adapter)).read_all()

    @overload
    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | bool = True
    ) -> Reply: ...
    @overload
    def generate(
        self,
        prompt: list[str] | Sequence[Sequence[int]],
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
        progress: bool = True,
    ) -> list[Reply]: ...
    def generate(
        self,
        prompt: Any,
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
        progress: bool = True,
    ) -> Reply | list[Reply]:
        """What follows a text, token ids or `[tokens, width]` embeddings, with no template."""
        if _starts_with(prompt, str | list | tuple):
            return self._run_all([_task(one, sampling, adapter) for one in prompt], progress)
        return self._responder.start(_task(prompt, sampling, adapter)).read_all()

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | bool = True,
        **options: Unpack[ChatOptions],
    ) -> Iterator[str]:
        """The text of `generate`, or for messages of `chat`, piece by piece."""
        task = _task(_chat_or_plain(prompt, options), sampling, adapter)
        with self._responder.start(task) as generation:
            while not generation.reply.finish_reason:
                yield from (e.text for e in generation.read().events if isinstance(e, Answer))

    def count_tokens(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> int:
        """Of the prompt that `generate`, or for messages `chat`, would compute."""
        if not isinstance(given := _chat_or_plain(prompt, options), Chat | str):
            raise ValueError("count_tokens takes a text or a list of messages")
        return len(self._responder.encode(given))

    def embed(
        self, texts: str | Sequence[str], *, adapter: str | bool = True, progress: bool = True
    ) -> Floats:
        """A vector of length 1 for a text, or a row of such vectors for each of several."""
        listed = [texts] if isinstance(texts, str) else texts
        if not _starts_with(listed, str):
            raise ValueError("embed takes a text or a list of texts")
        if self._responder.pooling == "none":
            raise ValueError("embed needs a pooling other than none")
        tasks = [replace(_task(text, None, adapter), embed=True) for text in listed]
        vectors = normalised(np.array([r.embedding for r in self._run_all(tasks, progress)]))
        return vectors[0] if isinstance(texts, str) else vectors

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

    def _run_all(self, tasks: list[Task], progress: bool) -> list[Reply]:
        with progress_bars() as bar:

            def show(done: int) -> None:
                if progress:
                    bar(f"{done} of {len(tasks)} prompts", done, len(tasks))

            return self._responder.run_all(tasks, show)


def _starts_with(given: object, kind: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], kind)


def _task(prompt: Prompt, sampling: Sampling | None, adapter: str | bool) -> Task:
    if not isinstance(sampling, Sampling | None):
        raise ValueError(f"sampling must be a Sampling, not {type(sampling).__name__}")
    return Task(prompt, sampling or Sampling(), adapter=adapter)


def _chat_or_plain(prompt: Any, options: ChatOptions) -> Prompt:
    plain: Prompt = prompt
    return _chat(prompt, options) if options or _starts_with(prompt, Mapping) else plain


def _chat(messages: Messages, options: ChatOptions) -> Chat:
    if stray := options.keys() - ChatOptions.__annotations__.keys():
        raise TypeError(f"there is no keyword {min(stray)!r}")
    if not isinstance(variables := options.get("chat_template_kwargs") or {}, Mapping):
        raise ValueError("chat_template_kwargs must be a mapping")
    use = _tool_use(options.get("tool_choice", "auto"), options.get("parallel_tool_calls", True))
    continued = options.get("continue_final_message", False)
    return Chat(messages, options.get("tools") or (), use, variables, continued)


def _tool_use(choice: object, parallel: bool) -> ToolUse:
    match choice:
        case "auto" | "required":
            return ToolUse(choice == "required", parallel)
        case "none":
            return ToolUse(only=NO_TOOLS)
        case str(name) | {"function": {"name": str(name)}}:
            return ToolUse(name)
    raise ValueError("tool_choice must be auto, none, required or a tool's name")
