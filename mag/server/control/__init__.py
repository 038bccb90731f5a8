"""The routes that describe or steer the engine."""
