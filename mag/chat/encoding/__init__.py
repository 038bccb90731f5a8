"""Rendered prompts to tokens, at the cost of the new ones only."""
