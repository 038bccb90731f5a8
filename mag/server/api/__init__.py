"""A file for each API dialect, and what they share in reading a request."""
