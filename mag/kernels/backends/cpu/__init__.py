"""Vectorised C kernels, compiled on this machine and run by a native thread pool."""
