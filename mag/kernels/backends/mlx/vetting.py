"""Checks a tuned Metal kernel before it serves: a saved result may come from another machine."""

from __future__ import annotations

import logging
from contextlib import closing

from mag.errors import MagError
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import Op
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.backend import Backend, Weights
from mag.kernels.runtime.harness import Harness
from mag.kernels.runtime.step import Config, task_key

_TOLERANCE = 0.01  # relative RMS error
log = logging.getLogger(__name__)


class Vetting:
    """Which Metal kernels have matched the reference on this machine."""

    def __init__(self) -> None:
        self._verdicts: dict[str, bool] = {}

    def passes(
        self, backend: Backend, op: Op, weights: Weights, shape: Shape, kv: KvType, config: Config
    ) -> bool:
        key = f"{task_key(op, shape, kv)} {config}"
        if key not in self._verdicts:
            harness = Harness(backend, [op], weights, shape, kv=kv, context=2 * shape.tokens)
            with closing(harness):
                self._verdicts[key] = _matches(harness, config)
        return self._verdicts[key]


def _matches(harness: Harness, config: Config) -> bool:
    op, shape = harness.op, harness.shape
    harness.expect([[min(shape.tokens, n)] * shape.sessions for n in (40, 3)])
    try:
        error = harness.error(config)
    except MagError as failure:
        log.warning("%s, so MLX's own ops run in its place", failure)
        return False
    if error > _TOLERANCE:
        log.warning(
            "the Metal kernel for %s is off by %.3f, and is not used", op.description, error
        )
    return error <= _TOLERANCE
