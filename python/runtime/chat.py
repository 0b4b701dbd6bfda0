"""Chats with a model in the terminal, or answers one prompt."""

from runtime.cli.chat import main
from runtime.cli.common import run

if __name__ == "__main__":
    run(main)
