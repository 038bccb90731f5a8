"""Prefixes that sessions share, on the device, in RAM and on disk."""
