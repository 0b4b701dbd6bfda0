"""Turns a graph into the instructions of a GPU program."""
