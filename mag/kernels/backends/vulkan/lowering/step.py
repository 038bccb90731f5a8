"""Ops that open and close a step, or that read its tokens."""

from __future__ import annotations

from mag.kernels.backends.vulkan.packing import BLOCK
from mag.kernels.backends.vulkan.site import LOWERINGS, MOST_THREADS, Piece, ShaderSite, cdiv
from mag.kernels.ir import ops
from mag.kernels.ir.ops.adapter_number import AdapterNumber
from mag.kernels.ir.ops.packed_inputs import UnpackInputs
from mag.kernels.ir.ops.token_ids import TokenIds

_CHUNK = 1024  # as in `samples.slang`


@LOWERINGS.register(ops.PrepareBatch)
def _prepare_batch(op: ops.PrepareBatch, site: ShaderSite) -> None:
    tables = {
        "plan": site.tables.plan,
        "prepared": site.tables.batch,
        "sessions": site.tables.sessions,
    }
    site.launch("prepare_batch", (1,), 64, **tables, rows=site.shape.sessions, ahead=op.ahead)


@LOWERINGS.register(ops.Embedding)
def _embedding(op: ops.Embedding, site: ShaderSite) -> None:
    site.launch(
        "embedding",
        (cdiv(op.out.width // BLOCK, 64), site.shape.rows_of(op.out)),
        64,
        site.rows(op.out),
        site.matrix("weight", op.table),
        y=op.out,
        tokens=op.ids or site.tables.tokens,
        sessions=None if op.ids else site.tables.sessions,
        height=op.token_count,
        scale=float(op.scale),
    )


@LOWERINGS.register(TokenIds)
def _token_ids(op: TokenIds, site: ShaderSite) -> None:
    tables = {"tokens": site.tables.tokens, "sessions": site.tables.sessions}
    site.elementwise("token_ids", op.out, y=op.out, **tables, origin=op.origin)


@LOWERINGS.register(AdapterNumber)
def _adapter_number(op: AdapterNumber, site: ShaderSite) -> None:
    site.elementwise("adapter_number", op.out, y=op.out, sessions=site.tables.sessions)


@LOWERINGS.register(UnpackInputs)
def _unpack_inputs(op: UnpackInputs, site: ShaderSite) -> None:
    outs = {"ids": op.out_ids, "types": op.out_types, "positions": op.out_positions}
    site.elementwise("unpack_inputs", op.out_ids, words=site.tables.tokens, **outs)


@LOWERINGS.register(ops.Argmax)
def _argmax(op: ops.Argmax, site: ShaderSite) -> None:
    site.launch(
        "argmax",
        (site.shape.rows_of(op.out),),
        MOST_THREADS,
        site.rows(op.out),
        y=op.out,
        logits=op.logits,
        bonus=op.bonus,
        width=op.logits.width,
        AMONG=op.among if op.bonus else 0,
    )


@LOWERINGS.register(ops.Sample)
def _sample(op: ops.Sample, site: ShaderSite) -> None:
    shape, tables, width = site.shape, site.tables, op.logits.width
    count, chunks = shape.first_sample(shape.sessions), cdiv(width, _CHUNK)
    step = {"plan": tables.plan, "sessions": tables.sessions, "width": width}
    step |= {"samples": count // shape.sessions, "verifies": shape.verify}
    shared = site.rows(op.logits), Piece(given=step)
    scores = {
        "scores": site.temporary("float", count * width),
        "tops": site.temporary("float", count * chunks),
    }
    history = {"tokens": tables.tokens, "seen": tables.seen}
    adjusting = {"bias": tables.bias, "masks": tables.masks, **history}
    site.launch(
        "score", (chunks, count), MOST_THREADS, *shared, logits=op.logits, **scores, **adjusting
    )
    site.launch(
        "choose",
        (count,),
        MOST_THREADS,
        *shared,
        **scores,
        listed=site.temporary("int", 2 * count * chunks * _CHUNK),
        sampled=tables.sampled,
        CHUNKS=chunks,
    )
    site.launch(
        "commit", (1,), 64, *shared, **history, sampled=tables.sampled, count=shape.sessions
    )
