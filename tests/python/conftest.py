import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the million objects that importing the references makes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _never_the_users_cache(tmp_path_factory):
    """For fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNTIME_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell's background job ignores it, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    """No test finds what another one cached."""
    with tempfile.TemporaryDirectory(prefix="runtime-cache-") as folder:
        monkeypatch.setenv("RUNTIME_CACHE_DIR", folder)
        yield Path(folder)


@pytest.fixture(scope="session")
def llama_cpp_dir():
    """llama.cpp's source tree, for its converter, vocabularies and chat templates."""
    if not (tree := os.environ.get("LLAMA_CPP_DIR")):
        pytest.skip("LLAMA_CPP_DIR is not set; scripts/test sets it")
    return Path(tree)
