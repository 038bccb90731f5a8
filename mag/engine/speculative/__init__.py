"""Speculative decoding: drafters guess tokens, and one step of the model checks them all."""
