"""From what a user typed to a model on disk, and from there to a checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.gguf.reader import read_gguf
from runtime.checkpoint.hf.folder import read_folder
from runtime.checkpoint.hub.repository import HubModel
from runtime.checkpoint.layout import normalized
from runtime.conversion.gguf_writer import write_gguf
from runtime.conversion.quantize import quantized
from runtime.errors import ModelError
from runtime.families import FAMILIES, LACKING
from runtime.files import cache_dir
from runtime.partial import partial_file
from runtime.progress import Progress
from runtime.text.tokenizers.hf_vocabulary import read_vocabulary

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_CONVERSION_VERSION = 1  # raise it when the converter's output changes


def locate_model(
    model: str | None,
    *,
    hf: str | None = None,
    offline: bool = False,
    progress: Progress | None = None,
) -> Path:
    """A path, a Hugging Face `repository[:quant]` or, given neither, the default model."""
    if model is None and hf is None:
        return _default_model(offline, progress)
    named = named_model(model, hf)
    return named if isinstance(named, Path) else _from_hub(named, offline, progress)


def named_model(model: str | None, hf: str | None) -> Path | HubModel:
    if hf is not None:
        if model is not None:
            raise ValueError("give a model or a Hugging Face repository (-hf), not both")
        if not (remote := HubModel.parse(hf, prefers_gguf=True)):
            raise ModelError(f"{hf!r} is not of the form owner/name or owner/name:quant")
        return remote
    if not model:
        raise ModelError("the model's name is empty")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises for an unknown user)
    with blaming(path):
        if path.exists():
            return path
        remote = HubModel.parse(model, prefers_gguf=False)
        if not remote or path.suffix in (".gguf", ".safetensors") or path.parent.is_dir():
            raise ModelError("no such file or folder")
    return remote


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the headers of a GGUF (any shard) or of a safetensors folder."""
    with blaming(path):
        if path.suffix == ".safetensors" and path.is_file():
            path = path.parent
        if not path.is_dir():
            return normalized(read_gguf(path, FAMILIES))
        checkpoint = read_folder(path, FAMILIES.values(), LACKING)
    checkpoint = replace(checkpoint, metadata={**checkpoint.metadata, **read_vocabulary(path)})
    with blaming(path):
        return normalized(checkpoint)


def _from_hub(model: HubModel, offline: bool, progress: Progress | None) -> Path:
    with blaming(model.folder):
        if cached := model.find_cached():
            return cached
    if offline:
        raise ModelError(f"{model} is not a file or in the cache, and cannot be fetched offline")
    from runtime.checkpoint.hub.download import download

    return download(model, progress)


def _default_model(offline: bool, progress: Progress | None) -> Path:
    name = f"{DEFAULT_MODEL.partition('/')[2]}-q8_0-v{_CONVERSION_VERSION}.gguf"
    target = cache_dir() / "models" / name
    with blaming(target):
        if target.exists():
            return target
        target.parent.mkdir(parents=True, exist_ok=True)
    source = open_checkpoint(_from_hub(HubModel(DEFAULT_MODEL, None, False), offline, progress))
    with blaming(target), partial_file(target) as partial:
        if not target.exists():  # another process may have converted it while we waited
            write_gguf(quantized(source, "q8_0"), partial, progress)
    return target
