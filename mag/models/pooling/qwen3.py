"""Qwen3-Embedding and Qwen3-Reranker: the dense decoder over packed inputs, with no KV cache."""

from __future__ import annotations

import numpy as np

from mag.formats import Checkpoint
from mag.formats.encodings import ENCODINGS
from mag.formats.tensor import Bytes, Tensor
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Value
from mag.kernels.ir.ops.packed_attention import WIDEST_HEAD, PackedAttention
from mag.kernels.ir.ops.packed_inputs import UnpackInputs
from mag.kernels.ir.ops.packed_rotation import PackedRotation
from mag.kernels.ir.weights import Weight
from mag.models.layers import AttentionHeads, mlp
from mag.models.parts import Parts
from mag.models.pooling.heads import embedded, finished
from mag.models.pooling.recipe import Pooling
from mag.models.rope import Rope


def trace(checkpoint: Checkpoint, pooling: Pooling) -> Graph:
    model, c, t = Parts(checkpoint), checkpoint.config, Tracer()
    c.expect("hidden_act", "silu")
    for key in ("use_sliding_window", "attention_bias", "use_bidirectional_attention"):
        c.expect(key, False)
    for key in ("is_causal", "attention.causal"):
        c.expect(key, True)
    heads = AttentionHeads.of(model)
    rope = Rope.of(model, heads.dim)
    if heads.dim > WIDEST_HEAD or 2 * rope.frequencies.size != heads.dim:
        raise model.error(f"has heads over {WIDEST_HEAD} wide, or rotates only a part of them")

    t.record(inputs := UnpackInputs.of())
    table, positions = model.table("token_embd", model.width), inputs.out_positions
    x = t.embed(table, ids=inputs.out_ids)
    for index in range(c.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        x = t.add(x, _attention(t, p, t.rms_norm(x, p.norm("attn_norm")), positions, heads, rope))
        x = t.add(x, mlp(t, p, t.rms_norm(x, p.norm("ffn_norm"))))
    norm = model.norm("output_norm")
    if pooling.judges:
        result = t.linear(t.rms_norm(x, norm), _verdict(checkpoint, model), wide=True)
    else:
        result = embedded(t, t.rms_norm(x, norm, wide=True), positions, pooling)
    model.outside().skip("output", "lm_head")
    model.check_all_used()
    return finished(t, x, result)


def _attention(
    t: Tracer, p: Parts, x: Value, positions: Value, heads: AttentionHeads, rope: Rope
) -> Value:
    def rotated(y: Value, norm: str, gain: float) -> Value:
        normed = t.rms_norm(y, p.norm(norm, heads.dim, times=gain))
        return t.record(PackedRotation.of(normed, positions, rope.frequencies))

    q, k, v = (t.linear(x, p.weight(matrix)) for matrix in p.split("attn_qkv", heads.rows))
    q, k = rotated(q, "attn_q_norm", rope.gain), rotated(k, "attn_k_norm", 1)
    mixed = t.record(PackedAttention.of(q, k, v, positions, heads.dim, causal=True))
    return t.linear(mixed, p.matrix("attn_output", p.width, mixed.width))


def _verdict(checkpoint: Checkpoint, model: Parts) -> Weight:
    """One row: the head's for "yes" less that for "no". Some releases hold just that."""
    top, size = model.outside(), model.config.integer("vocab_size")
    if top.has("score"):
        return top.row("score")
    if model.gguf:
        head = top.tensor("cls.output", 2, model.width)
    elif not top.has("lm_head"):
        head = model.tensor("token_embd", size, model.width)
    else:
        head = top.tensor("lm_head", size, model.width)

    def fetch(start: int, stop: int) -> Bytes:
        import torch

        rows = (0, 1) if model.gguf else [_token(checkpoint, model, w) for w in ("yes", "no")]
        yes, no = (head.weight().read(n, n + 1, torch.device("cpu")).dequantise() for n in rows)
        return np.ascontiguousarray((yes - no).numpy()[start:stop]).view(np.uint8)

    return model.weight(Tensor(head.name, (1, model.width), ENCODINGS["F32"], fetch), exact=True)


def _token(checkpoint: Checkpoint, model: Parts, word: str) -> int:
    token: int | None = checkpoint.tokenizer.backend.token_to_id(word)
    if token is None:
        raise model.error(f"has no token for {word!r}, by which a reranker answers")
    return token
