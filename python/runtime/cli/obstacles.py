"""Everything that keeps a model from running here, found from its headers."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from runtime.backends.cpu.head import HeadPlan
from runtime.backends.cpu.plan import MemoryPlan, size_text
from runtime.backends.devices import plan_backend
from runtime.checkpoint import Checkpoint
from runtime.checkpoint.fingerprint import model_files
from runtime.checkpoint.gguf.reader import read_gguf
from runtime.checkpoint.hf.folder import CONFIG_FILE
from runtime.checkpoint.hub.repository import HubModel
from runtime.checkpoint.json_files import read_json
from runtime.checkpoint.layer import layer_and_name
from runtime.checkpoint.layout import normalized
from runtime.checkpoint.quantized.methods import joiner
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families import FAMILIES, build_graph
from runtime.graph import Graph
from runtime.graph.ggml_types import type_obstacle
from runtime.loader import Loader, chat_template
from runtime.locate import named_model
from runtime.machine import read_machine
from runtime.text import Tokenizer
from runtime.text.tokenizers.hf_vocabulary import read_vocabulary

if TYPE_CHECKING:
    from runtime.backends.gpu.drafting.plan import GpuHeadPlan
    from runtime.backends.gpu.plan import HybridPlan
    from runtime.backends.gpu.stages import StagedPlan

T = TypeVar("T")

_MAX_WIRINGS = 16


@dataclass
class Findings:
    """What could be worked out, and what stood in the way of the rest."""

    checkpoint: Checkpoint | None = None
    graph: Graph | None = None
    plan: "MemoryPlan | HybridPlan | StagedPlan | None" = None
    head: "HeadPlan | GpuHeadPlan | None" = None
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what will not work, though it runs
    in_every_quantization: bool = False  # whether an obstacle is the model's, not the file's

    def attempt(self, step: Callable[[], T], *, of_model: bool = False) -> T | None:
        try:
            return step()
        except ModelError as error:
            if not any(str(error) in known for known in self.obstacles):
                self.obstacles.append(str(error))
            self.in_every_quantization |= of_model
            return None


def examine(loader: Loader, path: Path) -> Findings:
    """`path` stands in for the model that `loader` names."""
    found = Findings()
    is_gguf = not (path.is_dir() or path.suffix == ".safetensors")
    whole = found.attempt(replace(loader, model=path, hf=None).checkpoint)
    if whole:
        found.checkpoint = whole
    elif is_gguf:
        _open_despite_types(path, found)
    elif (path / CONFIG_FILE).exists():
        found.attempt(lambda: joiner(Settings(read_json(path / CONFIG_FILE)), path))
        found.attempt(lambda: Tokenizer.from_metadata(read_vocabulary(path)), of_model=True)
    if found.checkpoint:
        found.graph = _wire(found.checkpoint, found)
        _check_text(found.checkpoint, found)
    if whole and (graph := found.graph):
        beside = found.attempt(lambda: _at_hand(loader, found).beside_drafter(whole, graph))
        planned, options, headed = beside or (graph, loader.backend_options(), None)
        found.plan = found.attempt(lambda: plan_backend(planned, options))
        found.head = headed.plan if headed else None
    if found.plan:
        found.attempt(found.plan.check)
    elif not loader.quantize:
        found.attempt(lambda: _check_size(path))
    return found


def _at_hand(loader: Loader, found: Findings) -> Loader:
    """Without a draft that would have to be fetched."""
    draft = loader.model_draft and named_model(os.fspath(loader.model_draft), None)
    if not isinstance(draft, HubModel) or draft.find_cached():
        return loader
    found.notes.append(f"{draft} is not downloaded, so its memory is not counted")
    return replace(loader, model_draft=None, speculate="off")


def _open_despite_types(path: Path, found: Findings) -> None:
    refused: dict[str, int] = {}
    if not (stored := found.attempt(lambda: read_gguf(path, FAMILIES, refused))):
        return
    by_type = defaultdict(list)
    for name, number in refused.items():
        by_type[number].append(name)
    if by_type:  # of which the loader has named the first
        found.obstacles.clear()
    for number, (first, *others) in by_type.items():
        subject = (
            f"{first} and {len(others)} more tensors have" if others else f"tensor {first} has"
        )
        found.obstacles.append(f"{subject} {type_obstacle(number)}")
    if not (checkpoint := found.attempt(lambda: normalized(stored))):
        _check_text(stored, found)
    found.checkpoint = checkpoint


def _wire(checkpoint: Checkpoint, found: Findings) -> Graph | None:
    """Wiring stops at the first setting or tensor that it refuses, so it is tried without that."""
    for _ in range(_MAX_WIRINGS):
        if graph := found.attempt(partial(build_graph, checkpoint), of_model=True):
            return None if checkpoint is not found.checkpoint else graph
        refusal = found.obstacles[-1]
        keys = {k: v for k, v in checkpoint.metadata.items() if f"setting {k} = " not in refusal}
        stray = {
            layer_and_name(name)[1]
            for name, weight in checkpoint.tensors.items()
            if f"tensor {weight.name} has no place" in refusal
        }
        if not stray and len(keys) == len(checkpoint.metadata):
            break
        tensors = {n: w for n, w in checkpoint.tensors.items() if layer_and_name(n)[1] not in stray}
        checkpoint = replace(checkpoint, metadata=keys, tensors=tensors)
    return None


def _check_text(checkpoint: Checkpoint, found: Findings) -> None:
    metadata = checkpoint.metadata
    if "tokenizer.ggml.tokens" not in metadata:
        found.notes.append("it has no vocabulary, so it can only be benchmarked")
        return
    if not (tokenizer := found.attempt(lambda: Tokenizer.from_metadata(metadata), of_model=True)):
        return
    if not (template := found.attempt(lambda: chat_template(checkpoint, tokenizer))):
        return
    try:
        template.encode([{"role": "user", "content": "Hello"}])
        if not template.call_style:
            found.notes.append(
                "its tool calls cannot be parsed, so requests with tools are refused"
            )
    except ValueError as error:
        found.notes.append(str(error))


def _check_size(path: Path) -> None:
    """Without a plan, the files' size is what is known."""
    size, available = 0, read_machine().available_memory
    with suppress(ModelError, OSError):
        size = sum(file.stat().st_size for file in model_files(path))
    if size > available:
        raise ModelError(
            f"the weights take about {size_text(size)}, but {size_text(available)} is available;"
            " use a smaller quantization"
        )
