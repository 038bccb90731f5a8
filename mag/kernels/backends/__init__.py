"""A folder for each backend, and `select`, which alone knows their names."""
