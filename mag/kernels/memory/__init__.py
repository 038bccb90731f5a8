"""Paged pools, the expert cache, scratch and the control tables."""
