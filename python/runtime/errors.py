"""The error that every layer raises for a model that cannot be used."""


class ModelError(Exception):
    """A model cannot be found, read or fitted in memory. The message is one line."""
