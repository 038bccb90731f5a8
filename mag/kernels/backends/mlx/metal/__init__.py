"""Metal kernels of our own, and their search spaces. Each `.metal` file is a function's body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, VERIFY_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.step import Config

LANES = 32  # threads of a SIMD group, on every Apple GPU
_SUMS_A_LANE = 64  # floats that attention may keep in a thread's registers


def candidates(op: ops.Op, shape: Shape) -> list[Config]:
    """The most promising first."""
    if type(op) is ops.Attention and not op.kv_cache.window and shape.tokens <= VERIFY_TOKENS:
        sharing, most = op.heads // op.kv_heads, min(8, _SUMS_A_LANE * LANES // op.head_dim)
        heads = [n for n in range(most, 0, -1) if sharing % n == 0][:2]
        tilings = (256, 4), (128, 4), (512, 2), (64, 8)
        return [
            {"heads": n, "span": span, "simds": simds} for span, simds in tilings for n in heads
        ]
    if isinstance(op, ops.GatedDeltaRule | ops.SelectiveScan):
        delta = isinstance(op, ops.GatedDeltaRule)
        key_dim, value_dim = op.state_size // op.z.width, op.z.width // op.heads
        tilings = ((2, 4), (1, 8), (4, 4), (8, 2)) if delta else ((4, 4), (2, 4), (1, 8), (8, 2))
        fitting = (t for t in tilings if key_dim % LANES == 0 and value_dim % (t[0] * t[1]) == 0)
        return [{"rows": rows, "simds": simds} for rows, simds in fitting]
    return []


class MetalKernels:
    """mag's own Metal kernels, as functions of arrays."""

    def __init__(self, define: Callable[..., Any]) -> None:
        """`define` is `mx.fast.metal_kernel`, or something that stands in for it."""
        self._attention = define(
            name="mag_attention",
            input_names=["queries", "pool", "places", "tail", "bounds"],
            output_names=["out_sums", "out_tops", "out_totals"],
            source=_source("attention"),
            header=_source("records"),
        )
        self._recurrence = define(
            name="mag_recurrence",
            input_names=["queries", "keys", "values", "decays", "strengths", "state"],
            output_names=["out", "out_state"],
            source=_source("recurrence"),
        )

    def attention(
        self,
        q: mx.array,
        pool: mx.array,
        places: mx.array,
        tail: mx.array,
        bounds: mx.array,
        bits: Sequence[int],
        config: Config,
        sinks: mx.array | None,
    ) -> mx.array:
        """The arguments are as in attention.metal. `bits` are those of keys and of values."""
        (sessions, tokens, heads, dim), simds = q.shape, config["simds"]
        groups = -(-places.shape[1] * PAGE_TOKENS // (config["span"] * simds))
        parts = sessions, tokens, heads, groups * simds
        sizes = {"DIM": dim, "QUERY_HEADS": heads, "KV_HEADS": pool.shape[1], "PAGE": PAGE_TOKENS}
        sums, tops, totals = self._attention(
            inputs=[q, pool, places, tail, bounds],
            template=_template(config, KEY_BITS=bits[0], VALUE_BITS=bits[1], **sizes),
            grid=(groups * simds * LANES, heads // config["heads"], sessions * tokens),
            threadgroup=(simds * LANES, 1, 1),
            output_shapes=[(*parts, dim), (*parts, 1), (*parts, 1)],
            output_dtypes=[mx.float32] * 3,
        )
        weights = mx.exp(tops - (top := tops.max(-2, keepdims=True)))
        total = (totals * weights).sum(-2)
        if sinks is not None:
            total += mx.exp(sinks[:, None] - top[..., 0, :])
        out: mx.array = (sums * weights).sum(-2) / mx.maximum(total, 1e-30)
        return out

    def recurrence(
        self, inputs: Sequence[mx.array], config: Config, *, delta: bool
    ) -> tuple[mx.array, mx.array]:
        """The outputs and the new state, from the inputs of recurrence.metal in order."""
        keys, values, state = inputs[1], inputs[2], inputs[5]
        sessions, heads, value_dim, key_dim = state.shape
        sizes = {"HEADS": heads, "KEY_HEADS": keys.shape[2], "KEY_DIM": key_dim}
        out, state = self._recurrence(
            inputs=list(inputs),
            template=_template(config, DELTA=int(delta), VALUE_DIM=value_dim, **sizes),
            grid=(LANES * value_dim // config["rows"], heads, sessions),
            threadgroup=(LANES * config["simds"], 1, 1),
            output_shapes=[values.shape, state.shape],
            output_dtypes=[mx.float32] * 2,
        )
        return out, state


def _source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.metal").read_text("utf-8")


def _template(config: Config, **sizes: int) -> list[tuple[str, int]]:
    return [*((name.upper(), value) for name, value in sorted(config.items())), *sizes.items()]
