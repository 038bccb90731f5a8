"""Sequences, their admission, and what the next step holds. No tensors."""
