"""JSON schemas and clients' grammars, compiled for llguidance."""
