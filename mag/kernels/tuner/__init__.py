"""Picks each op's fastest correct candidate on this machine, within one time budget."""

from mag.kernels.tuner.search import Tuner

__all__ = ["Tuner"]
