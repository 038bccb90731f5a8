"""Turns the engine's live objects into the snapshot that everyone else reads."""
