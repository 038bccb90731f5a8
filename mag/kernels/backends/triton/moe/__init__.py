"""Routed experts, on the device or offloaded to RAM."""
