"""The CUDA and HIP drivers, and the compiler's processes."""
