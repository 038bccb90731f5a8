"""Makes the engine take a path that it would otherwise take only by the clock or by size."""

import ctypes
import itertools
from pathlib import Path

from mag.engine.speculative import shapes, speculator
from mag.engine.speculative.estimates import Allowance, Costs
from mag.kernels.planning import placement
from mag.kernels.planning.cost import Place
from mag.kernels.runtime.executor import Executor


def draft_eagerly(monkeypatch):
    """Whatever a drafter offers is verified, as if that took no time and needed no compiling."""
    monkeypatch.setattr(Executor, "compile", lambda self, shape, draft=None: [])
    monkeypatch.setattr(speculator, "LEAST_GAIN", 0)
    monkeypatch.setattr(speculator, "MOST_REST", 0)
    monkeypatch.setattr(shapes, "BUILDS", 0)
    monkeypatch.setattr(Allowance, "add", lambda self, steps: None)
    monkeypatch.setattr(Costs, "of", lambda self, kind, guess: 0.0)


def impose_layout(monkeypatch, places):
    """The layers of a model on several devices get these places in turn."""

    def solve(cost, gpus, host, context, **wanted):
        pairs = zip(itertools.cycle(places), cost.layers)
        own = [place if layer.experts else Place(*place[:1] * 2) for place, layer in pairs]
        return placement._Problem(cost, [*gpus, host], context).judge(own)

    monkeypatch.setattr(placement, "solve", solve)


def keep_mlx_from_fusing():
    """On a CPU, each fused kernel costs MLX seconds of g++. Only C++ can set this mode."""
    import mlx.core as mx

    if not mx.metal.is_available():
        library, no_fuse = ctypes.CDLL(Path(mx.__file__).parent / "lib/libmlx.so"), 2
        library._ZN3mlx4core16set_compile_modeENS0_11CompileModeE(no_fuse)
