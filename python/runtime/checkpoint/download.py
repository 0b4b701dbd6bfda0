"""Fetching a model into the Hugging Face cache. Importing this module is slow."""

import hashlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from runtime.checkpoint.hf_folder import CONFIG_FILE
from runtime.checkpoint.hub_files import HubModel, hub_cache
from runtime.checkpoint.partial import partial_file
from runtime.checkpoint.safetensors_reader import weight_files
from runtime.errors import ModelError
from runtime.progress import Progress

_LISTING_SECONDS = 30
_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_CAUSES = {
    errors.GatedRepoError: f"it is gated; accept its terms on Hugging Face, then {_SIGN_IN}",
    errors.RepositoryNotFoundError: f"no such file or repository; if it is private, {_SIGN_IN}",
    errors.OfflineModeIsEnabled: "it is not in the cache, and HF_HUB_OFFLINE is set",
}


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
    paths = [_fetch(model, name, progress) for name in names]
    if CONFIG_FILE not in names:
        return paths[0]
    # The weights come last, so that a folder that has them all is whole.
    folder = paths[names.index(CONFIG_FILE)].parent
    for path in weight_files(folder):
        _fetch(model, path.name, progress)
    return folder


def _fetch(model: HubModel, name: str, progress: Progress) -> Path:
    bar = _reporting_bar(f"Downloading {Path(name).name}", progress)
    if name.endswith((".gguf", ".safetensors")):
        _fetch_blob(model, name, bar)
    return Path(hub.hf_hub_download(model.repository, name, cache_dir=hub_cache(), tqdm_class=bar))


def _fetch_blob(model: HubModel, name: str, bar: type[tqdm]) -> None:
    """Puts a large file where `hf_hub_download` looks first: that restarts a broken download."""
    url = hub.hf_hub_url(model.repository, name)
    about = hub.get_hf_file_metadata(url)
    digest, size = about.etag or "", about.size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    blob = model.folder / "blobs" / digest
    blob.parent.mkdir(parents=True, exist_ok=True)
    with partial_file(blob, resumable=True) as partial:
        if blob.exists() or (model.folder / f"snapshots/{about.commit_hash}/{name}").exists():
            return
        partial.expect_room(size)
        if partial.size < size:
            options: dict[str, Any] = {"resume_size": partial.size, "expected_size": size}
            http_get(url, partial.file, headers=build_hf_headers(), tqdm_class=bar, **options)
            partial.file.flush()
        with partial.path.open("rb") as written:
            if hashlib.file_digest(written, "sha256").hexdigest() != digest:
                partial.file.truncate(0)
                raise ModelError(f"{name} of {model.repository} arrived damaged; try again")
        partial.finish()


def _reporting_bar(label: str, progress: Progress) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n
            progress(label, int(self.n), int(self.total or self.n))

    return Bar
