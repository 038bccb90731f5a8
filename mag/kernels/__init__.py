"""Ops, their reference, the backends that run them, and the tuner."""
