"""Opening a step, and closing it with the sampler."""
