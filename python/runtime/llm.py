"""The public API, and the one place that puts a model's parts together."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from runtime.backends.devices import check_device, open_backend
from runtime.checkpoint import Checkpoint, locate_model, open_checkpoint, quantized
from runtime.checkpoint.fingerprint import fingerprint, model_files
from runtime.engine import Engine, Request, Sampling
from runtime.engine.disk_cache import DiskCache, warn_unusable
from runtime.engine.draft_model import DraftModel, check_vocabularies
from runtime.engine.engine import MAX_QUEUE, MAX_SEQUENCES
from runtime.engine.lookup import Lookup
from runtime.engine.sampling import model_defaults
from runtime.engine.speculation import Drafter, Speculator
from runtime.engine.step_costs import StepCosts
from runtime.errors import ModelError
from runtime.files import cache_dir, read_text
from runtime.graph import Graph
from runtime.graph.backend import Backend, PortablePages
from runtime.graph.weight import Floats
from runtime.models import build_graph
from runtime.progress import Progress
from runtime.responder import Generation, Messages, Responder
from runtime.text import Answer, ChatTemplate, Tokenizer

PathLike = str | os.PathLike[str]

SPECULATION = ("off", "lookup", "draft")


@dataclass(frozen=True, kw_only=True)
class Loader:
    """Which model to load and how. The fields are `LLM`'s keywords and the commands' flags."""

    model: PathLike | None = None
    hf: str | None = None
    offline: bool = False
    quantize: str | None = None
    device: str = "auto"
    gpu_memory: float | None = None
    threads: int | None = None
    tensor_parallel: int | None = None
    context: int | None = None
    chunk: int | None = None
    kv_type: str = "f16"
    deterministic: bool = False
    speculate: str | None = None
    model_draft: PathLike | None = None
    disk_cache: float = 0
    chat_template_file: PathLike | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_device(self.device, self.gpu_memory)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ValueError("chat_template_kwargs must be a mapping")
        for name in ("threads", "tensor_parallel", "context", "chunk"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}")
        if not isinstance(self.deterministic, bool):
            raise ValueError(f"deterministic must be True or False, not {self.deterministic!r}")
        if self.speculate not in (None, *SPECULATION):
            raise ValueError(f"speculate must be off, lookup or draft, not {self.speculate!r}")
        if self.speculate == "draft" and self.model_draft is None:
            raise ValueError("speculating with a draft model needs one: give -md (model_draft)")
        if self.speculate == "lookup" and self.model_draft is not None:
            raise ValueError("lookup uses no draft model: drop -md (model_draft) or --speculate")
        size = self.disk_cache
        if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < 2**30:
            raise ValueError(f"disk_cache must be a number of GiB, 0 or more, not {size!r}")

    @property
    def backend_options(self) -> dict[str, Any]:
        names = (
            "device",
            "gpu_memory",
            "threads",
            "tensor_parallel",
            "context",
            "chunk",
            "kv_type",
            "deterministic",
        )
        return {name: getattr(self, name) for name in names}

    def checkpoint(self, progress: Progress | None = None) -> Checkpoint:
        model = None if self.model is None else os.fspath(self.model)
        path = locate_model(model, hf=self.hf, offline=self.offline, progress=progress)
        checkpoint = open_checkpoint(path)
        return checkpoint if self.quantize is None else quantized(checkpoint, self.quantize)

    def backend(self, graph: Graph, progress: Progress | None = None) -> Backend:
        return open_backend(graph, progress, **self.backend_options)

    def responder(
        self,
        progress: Progress | None = None,
        *,
        max_sequences: int = MAX_SEQUENCES,
        max_queue: int = MAX_QUEUE,
    ) -> Responder:
        """The weights come last, so that any other fault shows within seconds."""
        file = self.chat_template_file
        source = None if file is None else read_text(Path(file))
        checkpoint = self.checkpoint(progress)
        graph = build_graph(checkpoint)
        tokenizer = Tokenizer.from_metadata(checkpoint.metadata)
        template = ChatTemplate.from_metadata(checkpoint.metadata, tokenizer, source)
        draft_graph = self._draft_graph(checkpoint, graph, progress)
        identity = self._identity(checkpoint) if self.disk_cache else None
        with ExitStack() as on_failure:
            backend = self.backend(graph, progress)
            on_failure.callback(backend.close)
            drafter = self._drafter(draft_graph, backend, progress)
            engine = Engine(
                backend,
                max_sequences=max_sequences,
                max_queue=max_queue,
                speculator=Speculator(drafter, StepCosts(graph.bytes_read)) if drafter else None,
                disk=self._disk(backend, identity) if identity else None,
            )
            on_failure.pop_all()
        return Responder(
            self.name(checkpoint),
            engine,
            tokenizer,
            template,
            model_defaults(checkpoint.metadata),
            dict(self.chat_template_kwargs or {}),
        )

    def name(self, checkpoint: Checkpoint) -> str:
        """For display: a Hugging Face id as it was given, or else the file's or folder's name."""
        given = self.hf or self.model
        if given and not Path(given).expanduser().exists():
            return os.fspath(given)
        return checkpoint.path.absolute().name

    def _draft_graph(
        self, target: Checkpoint, graph: Graph, progress: Progress | None
    ) -> Graph | None:
        if self.model_draft is None or self.speculate == "off":
            return None
        draft = Loader(model=self.model_draft, offline=self.offline).checkpoint(progress)
        check_vocabularies(*(c.metadata.get("tokenizer.ggml.tokens", ()) for c in (target, draft)))
        draft_graph = build_graph(draft)
        if graph.is_recurrent or draft_graph.is_recurrent:
            raise ModelError("a model with recurrent layers cannot take back a draft; drop -md")
        return draft_graph

    def _drafter(
        self, graph: Graph | None, target: Backend, progress: Progress | None
    ) -> Drafter | None:
        if graph is None:
            return None if self.speculate == "off" or target.state_count else Lookup()
        context = min(target.context, graph.context_length)
        loader = Loader(device="cpu", threads=self.threads, context=context, kv_type=self.kv_type)
        return DraftModel(loader.backend(graph, progress), target.vocab_size)

    def _identity(self, checkpoint: Checkpoint) -> str:
        """Our own code counts, as any change to it may change a page's layout or its rounding."""
        native = find_spec("runtime._native")
        code = sorted(Path(__file__).parent.rglob("*.py"))
        code += [Path(native.origin)] if native and native.origin else []
        weights = fingerprint(model_files(checkpoint.path))
        return f"{weights} {(self.quantize or '').lower()} {fingerprint(code)}"

    def _disk(self, backend: Backend, identity: str) -> DiskCache | None:
        if backend.state_count or not isinstance(backend, PortablePages):
            return None
        folder, limit = cache_dir() / "prefixes", int(self.disk_cache * 2**30)
        try:
            return DiskCache(backend, backend.page_size, identity, folder, limit)
        except OSError as error:
            warn_unusable(folder, error)
            return None


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    tokens: list[int]  # of the reasoning and the text, without the end token
    finish_reason: str  # "stop" or "length"
    cached_tokens: int  # prompt tokens that were not computed again


class LLM:
    """A loaded model. Calls from several threads run together, in shared steps."""

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        hf: str | None = None,
        offline: bool = False,
        quantize: str | None = None,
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

    def chat(self, messages: Messages, sampling: Sampling | None = None) -> Reply:
        """The next assistant message, through the model's chat template."""
        return _finish(self._start(self._responder.encode_chat(messages), sampling, chat=True))

    def generate(self, prompt: str | Sequence[int], sampling: Sampling | None = None) -> Reply:
        """What follows a text or a list of token ids, with no template."""
        return _finish(self._start(self._tokens(prompt), sampling, chat=False))

    def stream(
        self, prompt: str | Sequence[int] | Messages, sampling: Sampling | None = None
    ) -> Iterator[str]:
        """The text of `generate`, or for messages of `chat`, piece by piece."""
        chat = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
        tokens = (
            self._responder.encode_chat(cast(Messages, prompt)) if chat else self._tokens(prompt)
        )
        with self._start(tokens, sampling, chat) as generation:
            while not generation.finish_reason:
                yield from (e.text for e in generation.read().events if isinstance(e, Answer))

    def logits(self, tokens: Sequence[int]) -> Floats:
        """A `[len(tokens), vocabulary]` array: row `i` scores the token after `tokens[i]`."""
        engine, prompt = self._responder.engine, self._tokens(tokens)

        def keep(start: int, rows: Floats) -> None:
            result[start : start + len(rows)] = rows

        request = Request(prompt, Sampling(max_tokens=0), on_prompt_logits=keep)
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

    def _tokens(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            return self._responder.encode_text(prompt)
        if isinstance(prompt, Sequence | np.ndarray) and not isinstance(prompt, bytes):
            return list(prompt)
        raise ValueError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}")

    def _start(self, prompt: list[int], sampling: Sampling | None, chat: bool) -> Generation:
        if not isinstance(sampling, Sampling | None):
            raise ValueError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        return self._responder.start(prompt, sampling or Sampling(), chat=chat)


def _finish(generation: Generation) -> Reply:
    with generation:
        while not (reason := generation.finish_reason):
            generation.read()
    cached = generation.latest.cached_tokens
    return Reply(generation.text, generation.reasoning, generation.tokens, reason, cached)
