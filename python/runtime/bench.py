"""Measures prefill and decode speed."""

from runtime.cli.bench import main
from runtime.cli.common import run

if __name__ == "__main__":
    run(main)
