"""Measures how well a model predicts a text."""

from runtime.cli.common import run
from runtime.cli.perplexity import main

if __name__ == "__main__":
    run(main)
