"""Tracing: a model calls a `Tracer`, which records a flat list of ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from mag.kernels.ir import ops
from mag.kernels.ir.ops import KVCache, Op, RMSNorm, Value
from mag.kernels.ir.ops.base import Shape as Shape
from mag.kernels.ir.weights import KvType, Weight

P = ParamSpec("P")


@dataclass(frozen=True)
class Landmarks:
    """What a learned drafter takes from its target."""

    embedding: ops.Embedding
    streams: tuple[Value, ...]  # the residual stream before each layer, and after the last
    norm: RMSNorm | None  # the final norm; None after hyper-connections
    head: Weight


@dataclass(frozen=True, eq=False)
class Draft:
    """A step in which a learned drafter guesses tokens over its target's KV, writing no state."""

    ops: tuple[Op, ...]
    tokens: tuple[int, ...]  # each session's, starting with `control.PREVIOUS`
    picks: tuple[Value, ...]  # the guesses in order: one from a value by session, else one a row
    first_row: int = 0  # of those that hold a guess
    passes: int = 1  # through the drafter's layers

    @property
    def length(self) -> int:
        rows = len(self.tokens) - self.first_row
        return sum(1 if pick.per_session else rows for pick in self.picks)

    @property
    def reach(self) -> int:
        """How many positions past a session's end it may write."""
        return len(self.tokens) + max(
            (op.ahead for op in self.ops if type(op) is ops.PrepareBatch), default=0
        )


@dataclass(frozen=True)
class Graph:
    """A model as a flat list of ops."""

    ops: tuple[Op, ...]
    logits: Value
    landmarks: Landmarks | None = None
    drafts: tuple[Draft, ...] = ()  # from short to long
    # Its steps hold packed inputs, and sample nothing. `logits` is then each token's result.
    packed: bool = False
    base: Graph | None = None  # of one with LoRA adapters: the same without them

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @property
    def weights(self) -> list[Weight]:
        every = (*self.ops, *(op for draft in self.drafts for op in draft.ops))
        return list(dict.fromkeys(weight for op in every for weight in op.find(Weight)))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def recurrent(self) -> bool:
        """Whether a session has state that cannot be rewound, as a sliding window also is."""
        windows = any(kv_cache.window for kv_cache in self.kv_caches)
        return windows or any(op.recurrent for op in self.ops)

    @property
    def kv_caches(self) -> list[KVCache]:
        return list(dict.fromkeys(kv_cache for op in self.ops for kv_cache in op.find(KVCache)))

    def kv_type(self, asked: KvType) -> KvType:
        """The type in which its keys and values are kept."""
        return "f16" if any(cache.outliers for cache in self.kv_caches) else asked


def _recorded(make: Callable[P, Op]) -> Callable[Concatenate[Tracer, P], Value]:
    def record(tracer: Tracer, /, *arguments: P.args, **options: P.kwargs) -> Value:
        return tracer.record(make(*arguments, **options))

    return record


class Tracer:
    """Records a model's ops in order. `record` takes any op; the common ones have a shorthand."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._streams: list[Value] = []

    def record(self, op: Op) -> Value:
        self.ops.append(op)
        return op.result

    embed = _recorded(ops.Embedding.of)
    rms_norm = _recorded(ops.RowWise.rms_norm)
    linear = _recorded(ops.Linear.of)
    activate = _recorded(ops.RowWise.act_and_mul)
    add = _recorded(ops.RowWise.residual_add)
    compute = _recorded(ops.RowWise.of)
    columns = _recorded(ops.Concat.of_slice)
    concat = _recorded(ops.Concat.of)
    experts = _recorded(ops.Experts.of)
    attention = _recorded(ops.Attention.of)
    conv = _recorded(ops.ShortConv.of)
    delta = _recorded(ops.GatedDeltaRule.of)
    scan = _recorded(ops.SelectiveScan.of)
    row = _recorded(ops.GatherRow.of)
    argmax = _recorded(ops.Argmax.of)

    def route(self, logits: Value, active: int, **options: Any) -> tuple[Value, Value]:
        """The experts' ids and weights. `options` are fields of `TopKRouter`."""
        self.ops.append(router := ops.TopKRouter.of(logits, active, **options))
        return router.out_ids, router.out_weights

    def begin(self, ahead: int) -> None:
        self.ops.append(ops.PrepareBatch(ahead))

    def layer_input(self, x: Value) -> None:
        """Note the residual stream at the start of each layer, for `Landmarks`."""
        self._streams.append(x)

    def finish(
        self, x: Value, norm: RMSNorm, head: Weight, scale: float = 1.0, softcap: float = 0.0
    ) -> Graph:
        """Add the final norm and the head, for each session's last token."""
        logits = self.linear(self.rms_norm(self.row(x), norm), head, scale=scale, wide=True)
        if softcap:
            logits = self.record(ops.RowWise.softcap(logits, softcap))
        return self.graph(x, logits, norm, head)

    def graph(self, x: Value, logits: Value, norm: RMSNorm | None, head: Weight) -> Graph:
        """For a model that has recorded its own way from the last residual stream to the logits."""
        embedding = next(op for op in self.ops if isinstance(op, ops.Embedding))
        landmarks = Landmarks(embedding, (*self._streams, x), norm, head)
        return Graph(tuple(self.ops), logits, landmarks)
