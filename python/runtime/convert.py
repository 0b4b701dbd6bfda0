"""Converts a model to a GGUF file."""

from runtime.cli.common import run
from runtime.cli.convert import main

if __name__ == "__main__":
    run(main)
