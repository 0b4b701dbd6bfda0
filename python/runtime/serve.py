"""Serves a model over HTTP, with OpenAI's and Anthropic's APIs."""

from runtime.cli.common import run
from runtime.cli.serve import main

if __name__ == "__main__":
    run(main)
