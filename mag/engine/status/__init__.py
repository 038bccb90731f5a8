"""What the engine shows of itself, as immutable data."""
