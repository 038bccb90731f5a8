"""BERT, RoBERTa and XLM-RoBERTa: learned positions, and a LayerNorm after each residual sum."""

from __future__ import annotations

from dataclasses import replace

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Value
from mag.kernels.ir.ops.expression import Expression, mean, read, rsqrt, tanh
from mag.kernels.ir.ops.packed_attention import WIDEST_HEAD, PackedAttention
from mag.kernels.ir.ops.packed_inputs import UnpackInputs
from mag.models.layers import QKV
from mag.models.parts import Parts
from mag.models.pooling.heads import embedded, finished, gelu
from mag.models.pooling.recipe import Pooling, position_offset

_HF_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "position_ids": "embeddings.position_ids",
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
    "pooler": "pooler.dense",
    "cls": "classifier.dense",
    "cls.output": "classifier.out_proj classifier",
}
# They read the stream, in which a few channels are far the largest. In 8 bits, these two make four
# fifths of the error, and all-MiniLM-L6-v2's cosine to float32 falls to 0.998 on short texts.
_SENSITIVE = ("attn_v", "ffn_up")


def trace(checkpoint: Checkpoint, pooling: Pooling) -> Graph:
    model, c, t = Parts(checkpoint, _HF_NAMES, "encoder.layer"), checkpoint.config, Tracer()
    c.expect("hidden_act", "gelu")
    c.expect("position_embedding_type", "absolute")
    c.expect("is_decoder", False)
    c.expect("attention.causal", False)
    dim, odd = divmod(model.width, model.integer("attention.head_count", "num_attention_heads"))
    if odd or dim % 8 or dim > WIDEST_HEAD:
        raise model.error(f"has heads of width {dim}: no multiple of 8 up to {WIDEST_HEAD}")

    t.record(inputs := UnpackInputs.of())
    x = _embeddings(t, model, inputs, position_offset(checkpoint))
    for index in range(c.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        q, k, v = (_linear(t, p, x, name, p.width) for name in QKV)
        mixed = t.record(PackedAttention.of(q, k, v, inputs.out_positions, dim))
        x = _add_and_norm(t, p, x, _linear(t, p, mixed, "attn_output", p.width), "attn_output_norm")
        up = _linear(t, p, x, "ffn_up", p.integer("feed_forward_length", "intermediate_size"))
        down = _linear(t, p, t.compute(gelu(read(up))), "ffn_down", p.width)
        x = _add_and_norm(t, p, x, down, "layer_output_norm")
    if pooling.task == "rerank":
        result = _score(t, model, x, pooled=checkpoint.architecture == "bert" and not model.gguf)
    else:
        result = embedded(t, x, inputs.out_positions, pooling)
    model.skip("position_ids", "pooler", "pooler.bias")
    model.check_all_used()
    return finished(t, x, result)


def _embeddings(t: Tracer, p: Parts, inputs: UnpackInputs, offset: int) -> Value:
    count = p.config.integer("context_length", "max_position_embeddings")
    positions = p.tensor("position_embd", count, p.width).rows(offset, count - offset)
    kinds = p.config.integer("tokenizer.ggml.token_type_count", "type_vocab_size", default=2)
    x = read(t.embed(p.table("token_embd", p.width), ids=inputs.out_ids))
    x += t.embed(p.weight(positions, exact=True), ids=inputs.out_positions)
    if kinds == 1:
        x += p.vector("token_types", p.width)
    else:
        x += t.embed(p.matrix("token_types", kinds, p.width, exact=True), ids=inputs.out_types)
    return _norm(t, p, x, "token_embd_norm")


def _linear(t: Tracer, p: Parts, x: Value, name: str, rows: int, *, exact: bool = False) -> Value:
    if name in _SENSITIVE:
        matrix = p.sensitive(name, rows, x.width)
    else:
        matrix = p.matrix(name, rows, x.width, exact=exact)
    return t.linear(x, replace(matrix, roundable=not exact), p.bias(name, rows), wide=exact)


def _add_and_norm(t: Tracer, p: Parts, x: Value, y: Value, name: str) -> Value:
    return _norm(t, p, read(t.add(x, y)), name)


def _norm(t: Tracer, p: Parts, x: Expression, name: str) -> Value:
    centred = x - mean(x, p.width)
    normed = centred * rsqrt(mean(centred * centred, p.width) + p.eps)
    return t.compute(normed * p.vector(name, p.width) + p.bias(name, p.width))


def _score(t: Tracer, model: Parts, x: Value, *, pooled: bool) -> Value:
    """BERT's classifier reads its pooler. RoBERTa's has a like layer of its own."""
    top = model.outside()
    if model.gguf and not top.has("cls"):
        raise model.error(
            "lacks the pooler that its classifier reads, which llama.cpp's converter leaves out: "
            "use the model's safetensors release"
        )
    owner, name = (model, "pooler") if pooled else (top, "cls")
    hidden = t.compute(tanh(read(_linear(t, owner, x, name, x.width, exact=True))), wide=True)
    return t.linear(hidden, top.row("cls.output"), top.bias("cls.output", 1), wide=True)
