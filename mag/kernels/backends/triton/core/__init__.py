"""What all kernels build on: device helpers, weight packing, launches and their registry."""
