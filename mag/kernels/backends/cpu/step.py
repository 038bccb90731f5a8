"""The launches that open and close a step, and choose tokens."""

from __future__ import annotations

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record, record
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir import ops
from mag.kernels.ir.ops.adapter_number import AdapterNumber
from mag.kernels.ir.ops.token_ids import TokenIds


@LOWERINGS.register(ops.PrepareBatch)
def _prepare_batch(b: Builder, op: ops.PrepareBatch) -> list[Record]:
    tables = b.tables("plan sessions batch")
    return [record("PrepareBatch", rows=b.frame.shape.sessions, ahead=op.ahead, **tables)]


@LOWERINGS.register(ops.Embedding)
def _embedding(b: Builder, op: ops.Embedding) -> list[Record]:
    tokens = {"tokens": op.ids} if op.ids else b.tables("tokens sessions")
    return [b.launch("Embedding", **b.own("out scale"), table=b.matrix(op.table), **tokens)]


@LOWERINGS.register(TokenIds)
def _token_ids(b: Builder, op: TokenIds) -> list[Record]:
    own = b.own("out origin") | b.tables("tokens sessions")
    return [b.launch("TokenIds", **own, width=op.out.width)]


@LOWERINGS.register(AdapterNumber)
def _adapter_number(b: Builder, op: AdapterNumber) -> list[Record]:
    return [b.launch("AdapterNumber", **b.own("out"), **b.tables("sessions"))]


@LOWERINGS.register(ops.Argmax)
def _argmax(b: Builder, op: ops.Argmax) -> list[Record]:
    return [b.launch("Argmax", **b.own("out logits bonus among"), width=op.logits.width)]


@LOWERINGS.register(ops.Sample)
def _sample(b: Builder, op: ops.Sample) -> list[Record]:
    size = 4 * b.frame.shape.sessions * op.logits.width
    launch = b.launch(
        "Sample",
        **b.tables("plan tokens batch sessions seen bias masks sampled"),
        logits=op.logits,
        vocabulary=b.frame.tables.seen.shape[1],
        scores=b.frame.temporary(size),
        candidates=b.frame.temporary(size),
    )
    return [launch]
