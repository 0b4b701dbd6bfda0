"""Routed experts that are read after the model has started: once, or whenever they are picked."""
