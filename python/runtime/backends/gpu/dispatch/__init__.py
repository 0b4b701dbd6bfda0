"""Chooses among kernels, for the instructions that have more than one way to run."""
