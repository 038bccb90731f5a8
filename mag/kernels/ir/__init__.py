"""The graph of ops that a model is traced to, and its quantised weights."""
