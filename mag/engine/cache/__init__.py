"""The paged KV cache and the prefix cache over it, on the device, in RAM and on disk."""
