"""The one place that puts a model's parts together."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from runtime.backends.common.hardware import sharing_pools
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.devices import is_cpu_alone, open_backend
from runtime.backends.pipeline.ranks import read_ranks
from runtime.checkpoint import Checkpoint
from runtime.checkpoint.fingerprint import fingerprint, model_files
from runtime.checkpoint.lora.adapter_files import read_adapter
from runtime.checkpoint.lora.adapters import with_adapters
from runtime.checkpoint.overrides import overridden
from runtime.conversion import quantized
from runtime.engine import Engine
from runtime.engine.cache.disk import DiskCache, warn_unusable
from runtime.engine.engine import MAX_QUEUE
from runtime.engine.inputs import Inputs
from runtime.engine.sampling import model_defaults
from runtime.engine.speculation.draft_model import DraftModel, check_vocabularies
from runtime.engine.speculation.lookup import Lookup
from runtime.engine.speculation.speculator import Drafter, Speculator
from runtime.engine.speculation.step_costs import StepCosts
from runtime.families import build_graph
from runtime.families.chat_templates import (
    TEMPLATE_NAMES,
    built_in_template,
    named_template,
    with_mended_template,
)
from runtime.files import cache_dir, read_input
from runtime.graph import Graph
from runtime.graph.backend import MAX_SEQUENCES, Backend, PagedCache, PortablePages, max_draft
from runtime.graph.passes.rows import trimmed
from runtime.locate import locate_model, open_checkpoint
from runtime.mtp import HeadChoice, Headed, holds_head
from runtime.progress import Progress, meanwhile
from runtime.responder import Responder
from runtime.responder.embedding import POOLINGS, stated_pooling, with_hidden_states
from runtime.responder.special import SpecialTokens
from runtime.text import ChatTemplate, Tokenizer

PathLike = str | os.PathLike[str]

SPECULATION = ("auto", "off", "lookup", "mtp", "draft")
ROPE_SCALINGS = ("none", "linear", "yarn")
REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")

_UNPLANNED_BYTES = 256 << 20  # more than a tokenizer and the server take
_CHOICES = {
    "rope_scaling": ROPE_SCALINGS,
    "pooling": POOLINGS,
    "reasoning_format": REASONING_FORMATS,
}
_ROPE_KEYS = {
    "rope_scaling": "rope.scaling.type",
    "rope_scale": "rope.scaling.factor",
    "rope_freq_base": "rope.freq_base",
    "yarn_orig_ctx": "rope.scaling.original_context_length",
}


def chat_template(
    checkpoint: Checkpoint, tokenizer: Tokenizer, source: str | None = None
) -> ChatTemplate:
    tokens = checkpoint.metadata["tokenizer.ggml.tokens"]
    if source in TEMPLATE_NAMES:
        source = named_template(str(source), tokens)
    fallback = built_in_template(checkpoint.architecture, tokens)
    metadata = with_mended_template(checkpoint.metadata)
    return ChatTemplate.from_metadata(metadata, tokenizer, source, fallback)


class _Drafting(NamedTuple):
    """What an MTP head or a draft model asks of the model, from the headers alone."""

    model: Graph
    options: BackendOptions  # a draft model's
    reserve: int = 0  # or the model's experts might take all the memory
    gpu_reserve: int = 0
    lookbacks: Mapping[str, int] | None = None
    choice: HeadChoice | None = None
    headed: Headed | None = None
    draft: Graph | None = None


@dataclass(frozen=True, kw_only=True)
class Loader:
    """Which model to load and how. The fields are `LLM`'s keywords and the commands' flags."""

    model: PathLike | None = None
    hf: str | None = None
    offline: bool = False
    quantize: str | None = None
    lora: PathLike | Sequence[PathLike] | None = None
    override_kv: Mapping[str, Any] | None = None
    rope_scaling: str | None = None
    rope_scale: float | None = None
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    embeddings: bool = False
    pooling: str | None = None
    device: str = "auto"
    memory: float | None = None
    gpu_memory: float | None = None
    threads: int | None = None
    tensor_parallel: int | None = None
    context: int | None = None
    max_model_len: int | None = None
    max_sequences: int = MAX_SEQUENCES
    chunk: int | None = None
    kv_type: str = "f16"
    deterministic: bool = False
    all_rows: bool = False
    speculate: str | None = None
    model_draft: PathLike | None = None
    disk_cache: float = 0
    reasoning_format: str = "auto"
    chat_template: str | None = None
    chat_template_file: PathLike | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.backend_options()  # checks them
        if not all(isinstance(path, str | os.PathLike) and path for path in self._adapter_paths):
            raise ValueError(f"lora must be a path or a list of paths, not {self.lora!r:.80}")
        for name in ("chat_template_kwargs", "override_kv"):
            given = getattr(self, name)
            if not isinstance(given, Mapping | None) or {*map(type, given or ())} - {str}:
                raise ValueError(f"{name} must be a mapping from names to values")
        for name, choices in _CHOICES.items():
            if (choice := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {choice!r:.40}")
        if self.chat_template is not None and self.chat_template_file is not None:
            raise ValueError("give a chat template or a file that holds one, not both")
        if self.speculate not in (None, *SPECULATION):
            raise ValueError(
                f"speculate must be one of {', '.join(SPECULATION)}, not {self.speculate!r}"
            )
        if self.speculate == "draft" and self.model_draft is None:
            raise ValueError("speculating with a draft model needs one: give -md (model_draft)")
        if self.speculate == "lookup" and self.model_draft is not None:
            raise ValueError("lookup uses no draft model: drop -md (model_draft) or --speculate")
        size = self.disk_cache
        if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < 2**30:
            raise ValueError(f"disk_cache must be a number of GiB, 0 or more, not {size!r}")

    def backend_options(self) -> BackendOptions:
        names = {field.name for field in fields(BackendOptions)}
        return BackendOptions(**{name: v for name, v in vars(self).items() if name in names})

    def checkpoint(self, progress: Progress | None = None) -> Checkpoint:
        model = None if self.model is None else os.fspath(self.model)
        path = locate_model(model, hf=self.hf, offline=self.offline, progress=progress)
        checkpoint = overridden(open_checkpoint(path), self.override_kv or {}, self._rope_settings)
        if self.quantize is not None:
            checkpoint = quantized(checkpoint, self.quantize, tables=False)
        paths = (Path(os.path.expanduser(path)) for path in self._adapter_paths)  # noqa: PTH111
        return with_adapters(checkpoint, [read_adapter(path, checkpoint) for path in paths])

    def backend(
        self,
        graph: Graph,
        progress: Progress | None = None,
        *,
        experts_late: bool = False,
        lookbacks: Mapping[str, int] | None = None,
        gpu_reserve: int = 0,
        reserve: int = 0,
    ) -> Backend:
        """Under torchrun only rank 0 returns; the others work for it, and then exit.

        `lookbacks` are those of the outputs that a draft head takes.
        """
        graph = self._needed_rows(graph, lookbacks)
        options = replace(
            self.backend_options(),
            experts_late=experts_late,
            gpu_reserve=gpu_reserve,
            reserve=reserve,
        )
        if ranks := read_ranks():
            from runtime.backends.pipeline.backend import open_pipeline

            return open_pipeline(graph, ranks, options, progress)
        return open_backend(graph, options, progress)

    def work_if_later_rank(self, progress: Progress | None = None) -> None:
        """Such a rank needs only its layers: the terminal, the port and the text are rank 0's."""
        if (ranks := read_ranks()) and ranks.own:
            self.backend(build_graph(self.checkpoint(progress)), progress, experts_late=True)

    def responder(
        self, progress: Progress | None = None, *, max_queue: int = MAX_QUEUE
    ) -> Responder:
        """It is ready once the dense weights are loaded. Any other fault shows before that."""
        self.work_if_later_rank(progress)
        source = self._template_source()
        checkpoint = self.checkpoint(progress)
        graph = build_graph(checkpoint)
        if pooling := self._pooling(checkpoint):
            graph = with_hidden_states(graph)
        tokenizer = cache(lambda: Tokenizer.from_metadata(checkpoint.metadata))
        template = cache(lambda: chat_template(checkpoint, tokenizer(), source))
        if not self.can_load_first():
            template()
        inputs = Inputs(graph.embedding_width, {a.name: a.digest() for a in checkpoint.adapters})
        draft = self._draft(checkpoint, progress)
        drafting = self._drafting(checkpoint, graph, draft)
        graph, choice, headed = drafting.model, drafting.choice, drafting.headed
        files = (checkpoint, draft) if draft and headed else (checkpoint,)
        identity = self._identity(*files) if self.disk_cache else None
        with ExitStack() as on_failure, sharing_pools():
            backend = self.backend(
                graph,
                meanwhile(template, progress),
                experts_late=True,
                lookbacks=drafting.lookbacks,
                gpu_reserve=drafting.gpu_reserve,
                reserve=drafting.reserve,
            )
            on_failure.callback(backend.close)
            drafter = self._drafter(drafting.draft, drafting.options, backend, progress)
            head = choice.open(headed.graphs, backend, progress) if choice and headed else None
            speculator = None
            if drafter or head:
                costs = StepCosts(graph.bytes_read)
                speculator = Speculator(drafter, costs, max_draft(backend), head)
            engine = Engine(
                backend,
                max_sequences=self.max_sequences,
                max_queue=max_queue,
                speculator=speculator,
                disk=self._disk(head.pages if head else backend, identity) if identity else None,
            )
            on_failure.pop_all()
        return Responder(
            self.name(checkpoint),
            engine,
            tokenizer(),
            template(),
            model_defaults(checkpoint.metadata),
            dict(self.chat_template_kwargs or {}),
            inputs,
            SpecialTokens.of(checkpoint.metadata, tokenizer()),
            pooling,
            self.reasoning_format,
            checkpoint.path.absolute().name,
        )

    def can_load_first(self) -> bool:
        """Whether the rest of a start may wait for the first report on the weights: that comes at
        once, and the memory plan's margin has room for what it has not seen."""
        machine = self.backend_options().usable_machine()
        is_roomy = machine.available_memory - machine.fillable_memory >= _UNPLANNED_BYTES
        is_here = self.model is not None and os.path.exists(self.model)  # noqa: PTH110
        return is_roomy and is_here and not read_ranks() and is_cpu_alone(self.device)

    def beside_drafter(
        self, model: Checkpoint, graph: Graph
    ) -> tuple[Graph, BackendOptions, Headed | None]:
        """What the model is planned from, and any head."""
        drafting = self._drafting(model, graph, self._draft(model, None))
        options = replace(
            self.backend_options(), reserve=drafting.reserve, gpu_reserve=drafting.gpu_reserve
        )
        return self._needed_rows(drafting.model, drafting.lookbacks), options, drafting.headed

    def _drafting(self, model: Checkpoint, graph: Graph, draft: Checkpoint | None) -> _Drafting:
        choice, options = self._head_choice(model, draft), self._draft_options()
        if choice and (headed := choice.wire(model, graph)):
            graphs, reserves = headed.graphs, (headed.plan.reserve, headed.gpu_reserve)
            return _Drafting(graphs.model, options, *reserves, graphs.lookbacks, choice, headed)
        if choice or not draft or holds_head(draft):
            return _Drafting(graph, options)
        small = self._needed_rows(build_graph(draft))
        context = min(MemoryPlan(graph, self.backend_options()).context, small.context_length)
        reserve = MemoryPlan(small, replace(options, context=context)).total().total
        return _Drafting(graph, options, reserve, draft=small)

    def _needed_rows(self, graph: Graph, lookbacks: Mapping[str, int] | None = None) -> Graph:
        return graph if self.all_rows else trimmed(graph, lookbacks)

    def _head_choice(self, model: Checkpoint, draft: Checkpoint | None) -> HeadChoice | None:
        """None if no MTP head is to draft. `draft` is the file that -md names."""
        forced = self.speculate == "mtp"
        if self._pooling(model):
            if forced:
                raise ValueError("a model that serves embeddings cannot draft with its MTP head")
            return None
        if forced or (holds_head(draft) if draft else self.speculate in (None, "auto")):
            return HeadChoice(self.backend_options(), forced, draft, self.quantize)
        return None

    def name(self, checkpoint: Checkpoint) -> str:
        """For display: a Hugging Face id as it was given, or else the file's or folder's name."""
        given = self.hf or self.model
        if given and not Path(given).expanduser().exists():
            return os.fspath(given)
        return checkpoint.path.absolute().name

    @property
    def _adapter_paths(self) -> Sequence[Any]:
        if isinstance(self.lora, list | tuple):
            return self.lora
        return () if self.lora is None else (self.lora,)

    @property
    def _rope_settings(self) -> dict[str, Any]:
        given = {key: getattr(self, name) for name, key in _ROPE_KEYS.items()}
        return {key: value for key, value in given.items() if value is not None}

    def _template_source(self) -> str | None:
        """Jinja, or the name of one of ours."""
        if self.chat_template_file is not None:
            return read_input(Path(self.chat_template_file))
        if (given := self.chat_template) is None or (isinstance(given, str) and "{" in given):
            return given
        if given not in TEMPLATE_NAMES:
            raise ValueError(
                f"there is no chat template named {given!r:.40}; leave it out to use the model's"
                f" own, or name one of {', '.join(TEMPLATE_NAMES)}"
            )
        return given

    def _pooling(self, checkpoint: Checkpoint) -> str | None:
        asked = self.embeddings or self.pooling
        if read_ranks():
            if asked:
                raise ValueError("a pipeline gives no embeddings")
            return None
        return self.pooling or stated_pooling(checkpoint.settings) or ("last" if asked else None)

    def _draft(self, target: Checkpoint, progress: Progress | None) -> Checkpoint | None:

        if self.model_draft is None or self.speculate == "off":
            return None
        draft = Loader(model=self.model_draft, offline=self.offline).checkpoint(progress)
        check_vocabularies(*(c.metadata.get("tokenizer.ggml.tokens", ()) for c in (target, draft)))
        return draft

    def _drafter(
        self,
        graph: Graph | None,
        options: BackendOptions,
        target: Backend,
        progress: Progress | None,
    ) -> Drafter | None:
        if graph is None:
            return None if self.speculate in ("off", "mtp") else Lookup()
        options = replace(options, context=min(target.context, graph.context_length))
        return DraftModel(open_backend(graph, options, progress), target.vocab_size)

    def _draft_options(self) -> BackendOptions:
        """With the memory that is available before the model is loaded."""
        return BackendOptions(
            device="cpu",
            machine=self.backend_options().usable_machine(),
            threads=self.threads,
            tensor_parallel=self.tensor_parallel,  # the same teams, so that it shares their threads
            max_sequences=self.max_sequences,
            kv_type=self.kv_type,
        )

    def _identity(self, *files: Checkpoint) -> str:
        """Our own code counts, as any change to it may change a page's layout or its rounding."""
        native = find_spec("runtime._native")
        code = sorted(Path(__file__).parent.rglob("*.py"))
        code += [Path(native.origin)] if native and native.origin else []
        weights = fingerprint([file for each in files for file in model_files(each.path)])
        changes = sorted({**self._rope_settings, **(self.override_kv or {})}.items())
        return f"{weights} {(self.quantize or '').lower()} {changes} {fingerprint(code)}"

    def _disk(self, backend: PagedCache, identity: str) -> DiskCache | None:
        if not isinstance(backend, PortablePages):
            return None
        folder, limit = cache_dir() / "prefixes", int(self.disk_cache * 2**30)
        try:
            return DiskCache(backend, identity, folder, limit)
        except OSError as error:
            warn_unusable(folder, error)
            return None
