"""Puts a graph's weights on a backend's device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.quantise import FLOAT_TYPES
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.backend import Backend, Saving, Weights


def matrices(graph: Graph) -> list[Weight]:
    """The weights that a backend packs."""
    taps = {f.weight for op in graph.ops for f in op.find(ops.CausalConv1d)}
    return [weight for weight in graph.weights if len(weight.shape) > 1 and weight not in taps]


def load_weights(
    backend: Backend,
    graph: Graph,
    progress: Callable[[int], None] = lambda done: None,
    wanted: Callable[[Weight], bool] = lambda matrix: True,
    saving: Saving | None = None,
) -> Weights:
    """Put every weight on the device. `progress` gets the bytes done, and may raise to give up."""
    packed, loaded, done = set(matrices(graph)), {}, 0
    own = [weight for weight in graph.weights if weight in packed and wanted(weight)]
    with closing(backend.pack_all(own, graph, saving)) as results:
        for weight in graph.weights:
            if weight not in packed:
                quantized = weight.read(0, weight.shape[0], backend.device)
                loaded[weight] = backend.held(quantized.dequantise())
            elif wanted(weight):
                loaded[weight] = next(results)
            done += weight.nbytes * (weight in loaded)
            progress(done)
    return loaded


def stand_ins(graph: Graph) -> Weights:
    """Enough of the weights to compile with, so that compiling can overlap their loading."""
    return {w: torch.empty(0, dtype=FLOAT_TYPES.get(w.layout, torch.int32)) for w in graph.weights}
