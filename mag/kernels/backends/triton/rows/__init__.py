"""Ops that work on one row at a time: norms, activations and routing."""
