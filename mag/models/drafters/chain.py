"""Drafters that guess one token a pass, from a token and the hidden state before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from mag.formats.tensor import computed
from mag.kernels.ir.control import PREVIOUS
from mag.kernels.ir.graph import Draft, Graph, Tracer
from mag.kernels.ir.ops import Attention, CausalConv1d, Op, Value, substitute
from mag.kernels.ir.weights import Weight
from mag.models.drafters.target import TargetModel

# From a token's embedding and a hidden state, to logits and the next hidden state.
Guess = Callable[[Tracer, Value, Value], tuple[Value, Value]]

_LENGTHS = 1, 2, 3, 5, 7


def chained(target: TargetModel, guess: Guess, table: Weight | None = None) -> Graph:
    """The first pass takes the target's last hidden state, after its final norm if it has one.

    A drafter with keys and values of its own has an entry for each position p, made from token p
    and hidden state p - 1 (zero at position 0), and each pass goes on to the next position.
    `table` is in place of the target's embedding.
    """
    marks, raw = target.landmarks, not target.landmarks.norm
    width = marks.streams[-1].width
    table, scale = table or marks.embedding.table, marks.embedding.scale
    taps = computed("delay", (width, 2), lambda: np.tile([1.0, 0.0], (width, 1)))
    delay = CausalConv1d(
        taps, activation="linear"
    )  # gives the row before, and keeps the last as state

    # One pass is traced, and then copied, so that all share its weights and KV caches.
    once, token, hidden = Tracer(), Value(target.width, "float"), Value(width).like(wide=raw)
    logits, next_hidden = guess(once, token, hidden)
    appends = [op.append for op in once.ops if isinstance(op, Attention) and op.append]

    in_target = Tracer()
    last = in_target.rms_norm(marks.streams[-1], marks.norm) if marks.norm else marks.streams[-1]
    before = in_target.conv(last, delay, wide=raw)
    if appends:
        inputs = {token: in_target.embed(table, scale), hidden: before}
        _copy(in_target, _needed([*once.ops, *appends]), inputs)

    t = Tracer()
    embedded = t.embed(table, scale)
    any_row = t.concat(*[embedded] * target.stream_count) if raw else embedded
    before = t.conv(any_row, delay, wide=raw)
    picks: list[Value] = []
    drafts = []
    for count in range(1, max(_LENGTHS) + 1):
        made = _copy(t, once.ops, {token: embedded, hidden: before})
        picks.append(t.argmax(made[logits]))
        if count in _LENGTHS:
            drafts.append(Draft(_needed(t.ops, picks), (PREVIOUS,), tuple(picks), passes=count))
        if appends:
            t.begin(count)
        embedded, before = t.embed(table, scale, picks[-1]), made[next_hidden]
    return replace(target.graph, ops=(*target.graph.ops, *in_target.ops), drafts=tuple(drafts))


def _copy(t: Tracer, ops: Sequence[Op], inputs: dict[Value, Value]) -> dict[Value, Value]:
    """Record ops again on other inputs. Returns what stands for each of their values."""
    values = inputs | {value: replace(value) for op in ops for value in op.outputs}
    t.ops += (substitute(op, values) for op in ops)
    return values


def _needed(ops: Sequence[Op], results: Iterable[Value] = ()) -> tuple[Op, ...]:
    """The ops that lead to a result, or to an op that is there for its effect."""
    wanted, kept = set(results), []
    for op in reversed(ops):
        if not op.outputs or wanted.intersection(op.outputs):
            wanted.update(op.inputs)
            kept.append(op)
    return tuple(reversed(kept))
