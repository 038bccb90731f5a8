"""The runtime of backends that lower ops to launches at fixed addresses, and replay those."""
