import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def llama_cpp_dir():
    """llama.cpp's source tree, for its converter, vocabularies and chat templates."""
    if not (tree := os.environ.get("LLAMA_CPP_DIR")):
        pytest.skip("LLAMA_CPP_DIR is not set; scripts/test sets it")
    return Path(tree)
