"""Executors of a graph."""
