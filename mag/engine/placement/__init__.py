"""Lays a model's layers and experts out over devices, and offloads what does not fit."""
