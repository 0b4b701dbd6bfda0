"""Routed experts, which the device and the CPU share out between them."""
