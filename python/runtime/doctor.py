"""Describes this machine, and what a model needs of it."""

from runtime.cli.common import run
from runtime.cli.doctor import main

if __name__ == "__main__":
    run(main)
