"""Fetching a model into the Hugging Face cache. Importing this module is slow."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from runtime.checkpoint.hf.folder import CONFIG_FILE
from runtime.checkpoint.hf.safetensors import weight_files
from runtime.checkpoint.hub.repository import HubModel, hub_cache
from runtime.errors import ModelError
from runtime.partial import expect_room, partial_file, partial_size
from runtime.progress import Progress

_LISTING_SECONDS = 30
_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_CAUSES = {
    errors.GatedRepoError: f"it is gated; accept its terms on Hugging Face, then {_SIGN_IN}",
    errors.RepositoryNotFoundError: f"no such file or repository; if it is private, {_SIGN_IN}",
    errors.OfflineModeIsEnabled: "it is not in the cache, and HF_HUB_OFFLINE is set",
}


class _Blob(NamedTuple):
    name: str
    url: str
    size: int
    path: Path  # in the cache, where its name is its SHA-256


def download(model: HubModel, progress: Progress | None) -> Path:
    try:
        return _download(model, progress or (lambda label, done, total: None))
    except ModelError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the library's
        causes = (text for kind, text in _CAUSES.items() if isinstance(error, kind))
        cause = next(causes, " ".join(str(error).split()) or type(error).__name__)
        raise ModelError(f"cannot download {model.repository}: {cause}") from error


def _download(model: HubModel, progress: Progress) -> Path:
    listing = hub.HfApi().model_info(model.repository, timeout=_LISTING_SECONDS)
    names = model.choose(file.rfilename for file in listing.siblings or [])
    # All from one commit: the repository may change in the hours that a download takes.
    commit = listing.sha
    paths = _fetch(model, commit, names, progress)
    if CONFIG_FILE in names:
        # The weights come last, so that a folder that has them all is whole.
        result = paths[names.index(CONFIG_FILE)].parent
        _fetch(model, commit, [path.name for path in weight_files(result)], progress)
    else:
        result = paths[0]
    if commit:
        model.set_latest(commit)
    return result


def _fetch(model: HubModel, commit: str | None, names: list[str], progress: Progress) -> list[Path]:
    blobs = {name: blob for name in names if (blob := _missing_blob(model, commit, name))}
    if blobs:
        (model.folder / "blobs").mkdir(parents=True, exist_ok=True)
        left = {blob.path: blob.size - partial_size(blob.path) for blob in blobs.values()}
        expect_room(model.folder / "blobs", sum(left.values()))
    paths = []
    for name in names:
        bar = _reporting_bar(f"Downloading {Path(name).name}", progress)
        if name in blobs and blobs[name].size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            _fetch_blob(blobs[name], bar)
        path = hub.hf_hub_download(
            model.repository, name, revision=commit, cache_dir=hub_cache(), tqdm_class=bar
        )
        paths.append(Path(path))
    return paths


def _missing_blob(model: HubModel, commit: str | None, name: str) -> _Blob | None:
    """None unless the file holds weights, has a known size and digest, and is not cached."""
    if not name.endswith((".gguf", ".safetensors")):
        return None
    url = hub.hf_hub_url(model.repository, name, revision=commit)
    about = hub.get_hf_file_metadata(url, retry_on_errors=True)
    if not about.etag or not re.fullmatch("[0-9a-f]{64}", about.etag) or not about.size:
        return None
    path = model.folder / "blobs" / about.etag
    if path.exists() or (model.folder / f"snapshots/{about.commit_hash}/{name}").exists():
        return None
    return _Blob(name, url, about.size, path)


def _fetch_blob(blob: _Blob, bar: type[tqdm]) -> None:
    """Puts a large file where `hf_hub_download` looks first: that restarts a broken download."""
    with partial_file(blob.path, resumable=True) as partial:
        if blob.path.exists():  # another process fetched it while we waited
            return
        if partial.size < blob.size:
            options: dict[str, Any] = {"resume_size": partial.size, "expected_size": blob.size}
            http_get(blob.url, partial.file, headers=build_hf_headers(), tqdm_class=bar, **options)
            partial.file.flush()
        with partial.path.open("rb") as written:
            if hashlib.file_digest(written, "sha256").hexdigest() != blob.path.name:
                partial.file.truncate(0)
                raise OSError(f"{blob.name} arrived damaged; try again")
        partial.finish()


def _reporting_bar(label: str, progress: Progress) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n
            progress(label, int(self.n), int(self.total or self.n))

    return Bar
