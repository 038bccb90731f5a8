"""Qwen4's n-gram embedding, which a few layers add to their residual streams."""

from __future__ import annotations

import math

import numpy as np

from mag.formats.tensor import computed
from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops import CONV_RING, CausalConv1d, Value
from mag.kernels.ir.ops.expression import maximum, mean, read, rsqrt, sigmoid
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.ops.token_ids import EXACT_IDS, TokenIds
from mag.models.hyper_connections import stream_count, stream_norm
from mag.models.parts import Parts

NAMES = {
    **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_MODULE = "ple.ple_embedding"  # in safetensors. GGUF has its numbers among the settings


def embeddings(t: Tracer, model: Parts, layers: int) -> dict[int, Value]:
    """By the layers that take them. They come first in a step, since the host looks them up."""
    listed = model.config.integers("ple.layers", "ple_layer_ids", default=())
    indexes = sorted({number - (not model.gguf) for number in listed})
    if not all(0 <= index < layers for index in indexes) or (model.gguf and len(indexes) > 1):
        named = ", ".join(map(str, listed))
        raise model.error(f"has n-gram embeddings in layers {named}, which is not supported")
    return {index: _embedding(t, model, model.layer(index)) for index in indexes}


def add_to_streams(t: Tracer, p: Parts, streams: Value, embedded: Value) -> Value:
    """Each stream takes the embedding as far as it agrees with it, and a convolution of that."""
    keys = t.linear(embedded, p.matrix("ple_key", streams.width, embedded.width))
    value = t.linear(embedded, p.matrix("ple_value", p.width, embedded.width))
    key, query = stream_norm(p, "ple_norm_key"), stream_norm(p, "ple_norm_query")
    score = mean(key.of(read(keys)) * query.of(read(streams)), p.width) * math.sqrt(p.width)
    root = score * rsqrt(maximum(maximum(score, 0 - score), 1e-6))  # which keeps its sign
    taken = t.compute(sigmoid(root) * t.concat(*[value] * stream_count(p)), wide=True)
    taps = p.taps("ple_conv1d", streams.width, p.integer("ple.conv_kernel", "ple_conv_kernel_size"))
    conv = CausalConv1d(taps, dilation=_length(p))
    local = t.conv(t.rms_norm(taken, stream_norm(p, "ple_norm_conv")), conv)
    return t.compute(read(streams) + taken + local, wide=True)


def _length(p: Parts) -> int:
    if (length := p.integer("ple.ngram_size", "ngram_size", least=2)) > CONV_RING:
        raise p.error(f"has n-grams of {length} tokens: at most {CONV_RING} are supported")
    return length


def _embedding(t: Tracer, model: Parts, p: Parts) -> Value:
    c, length = p.config, _length(p)
    heads = (length - 1) * p.integer("ple.heads_per_ngram", "heads_per_ngram")
    separator, *_ = c.integers("ple.eos_token_id", "eos_token_id")
    if p.gguf:
        keys = "layer_multipliers", "head_offsets", "head_vocab_sizes"
        multipliers, offsets, sizes = (c.integers(f"ple.{key}") for key in keys)
        table = model.row_table(
            "per_layer_token_embd", c.integer("embedding_length_per_layer_input")
        )
    else:
        multipliers = p.integers(f"{_MODULE}.layer_multipliers", length)
        offsets = p.integers(f"{_MODULE}.ngram_heads_offsets", heads)
        sizes = p.integers(f"{_MODULE}.ngram_heads_vocab_sizes", heads)
        columns = c.integer("ple_embed_dim", default=p.width) // heads
        rows = heads * c.integer("ngram_vocab_size_base", default=20_000_000)
        table = p.row_table(f"{_MODULE}.ngram_embedding", columns, about=rows)
    counts = len(multipliers), len(offsets), len(sizes)
    if counts != (length, heads, heads) or not all(
        0 <= first < first + size <= table.shape[0]
        for first, size in zip(offsets, sizes, strict=True)
    ):
        raise p.error(f"has n-gram hashes that do not fit its {table.shape[0]:,} rows of n-grams")
    if max(c.integer("vocab_size"), separator) >= EXACT_IDS:
        raise p.error("has too many tokens for n-grams")
    # Column i of this convolution is the token i before. Before the first there are separators.
    delays = computed("delays", (length, length), lambda: np.eye(length)[::-1])
    ids = t.record(TokenIds.of(length, separator))
    tokens = t.conv(ids, CausalConv1d(delays, activation="linear"), wide=True)
    return t.record(NgramEmbedding.of(tokens, table, separator, multipliers, offsets, sizes))
