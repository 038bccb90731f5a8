"""The op that closes a step. It writes tables and no value, so its oracle is `reference.sample`."""

from __future__ import annotations

from dataclasses import dataclass

from mag.kernels.ir.ops.base import Op, Value


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Closes a step: samples each session's next token and commits its length. See `control.py`."""

    logits: Value

    tag = "sample"
    on_main_device = True
