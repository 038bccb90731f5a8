"""The backend interface, and the executor that runs a graph's steps through it."""
