"""Holds the engine to a compute share, a temperature and a power draw, by resting between steps.

It needs no privileges, changes no setting of a device, and changes no step: output stays the same.
"""
