"""Runs a graph on a GPU, with the routed experts that do not fit there on the CPU."""
