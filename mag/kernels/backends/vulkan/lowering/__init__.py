"""For each op, the dispatches that run it and the configs that the tuner tries."""
