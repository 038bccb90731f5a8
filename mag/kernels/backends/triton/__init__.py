"""The GPU backend. A kernel file holds one operation: kernels, search space and lowering."""
