"""The commands behind `python -m runtime.<name>`."""
