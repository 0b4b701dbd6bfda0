"""Rewrites of a graph. No family knows of them."""
