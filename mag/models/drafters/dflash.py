"""DFlash: a few Qwen3 layers fill in a block of masks after the last sampled token, in one pass.

Their keys and values for the context come straight from the target's residual streams.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mag.formats import Checkpoint
from mag.formats.files import quoted
from mag.kernels.ir.control import PREVIOUS, VERIFY_TOKENS
from mag.kernels.ir.graph import Draft, Graph, Tracer
from mag.kernels.ir.ops import AppendKV, KVCache, RMSNorm, Value
from mag.kernels.ir.ops.streams import MixStreams
from mag.models.drafters.target import TargetModel, joined_product
from mag.models.layers import SLIDES, AttentionHeads, mlp
from mag.models.parts import HF_NAMES, Parts
from mag.models.rope import Rope

NAMES = HF_NAMES | {"enc.output_norm": "hidden_norm", "output": "lm_head"}

# Runs the sub-layer named "attn" or "ffn" on its normed input.
Around = Callable[[Tracer, Parts, str, Callable[[Value], Value], Value], Value]


def trace(target: TargetModel, checkpoint: Checkpoint) -> Graph:
    block = DraftBlock(target, checkpoint, NAMES)
    return block.finish([block.t.argmax(block.logits)])


class DraftBlock:
    """The pass up to `hidden` and `logits`, on which DFlash2 and DSpark build too."""

    def __init__(
        self,
        target: TargetModel,
        checkpoint: Checkpoint,
        hf_names: dict[str, str],
        *,
        around: Around = lambda t, p, name, inner, x: inner(x),
        from_anchor: bool = False,
    ) -> None:
        """`from_anchor`: unless the file says otherwise, row i guesses the token after its own."""
        c = checkpoint.config.overridden("dflash_config")
        self.model = model = target.parts(replace(checkpoint, config=c), hf_names)
        c.expect("hidden_act", "silu")
        for key in ("attention.scale", "attention.value_scale", "attention_value_scale"):
            c.expect(key)
        mask = c.integer("tokenizer.ggml.mask_token_id", "mask_token_id", least=0)
        if mask >= target.graph.vocabulary:
            raise model.error(f"has the mask token {mask}, which is not in its vocabulary")
        size = min(c.integer("block_size", default=16, least=2), VERIFY_TOKENS)
        self._tokens, self._target = (PREVIOUS, *[mask] * (size - 1)), target
        stated = c.get("sample_from_anchor")
        self.rows = range(0 if (from_anchor if stated is None else stated) else 1, size)

        self._in_target = Tracer()
        self._context = _context(self._in_target, target, model)
        rope = Rope.of(model, AttentionHeads.of(model.layer(0)).dim)
        self._frequencies = rope.frequencies
        self._scale = rope.score_gain(model) * rope.head_dim**-0.5

        self.t, marks = Tracer(), target.landmarks
        table, head = (
            model.table(name, model.width) if model.has(name) else shared
            for name, shared in (("token_embd", marks.embedding.table), ("output", marks.head))
        )
        scale = c.number("embedding_scale", "input_embedding_scale", default=marks.embedding.scale)
        t, x = self.t, self.t.embed(table, scale)
        for index in range(c.integer("block_count", "num_hidden_layers")):
            p = model.layer(index)
            halves = {"attn": partial(self._attention, p), "ffn": partial(mlp, t, p, wide=True)}
            for name, inner in halves.items():
                x = t.add(x, around(t, p, name, inner, t.rms_norm(x, p.norm(f"{name}_norm"))))
        self.hidden = t.rms_norm(x, model.norm("output_norm"))
        scale = c.number("logit_scale", "output_multiplier", default=1.0)
        self.logits = t.linear(self.hidden, head, scale=scale, wide=True)

    def finish(self, picks: Sequence[Value]) -> Graph:
        self.model.check_all_used()
        draft = Draft(tuple(self.t.ops), self._tokens, tuple(picks), self.rows.start)
        return replace(self._target.graph, ops=tuple(self._in_target.ops), drafts=(draft,))

    def _attention(self, p: Parts, x: Value) -> Value:
        t, in_target, heads, window = self.t, self._in_target, AttentionHeads.of(p), _window(p)
        q, k, v = p.split("attn_qkv", heads.rows)
        order = np.arange(heads.dim)
        if p.config.get("rope_is_neox_style") is False:  # its safetensors rotate adjacent pairs
            order = np.r_[order[::2], order[1::2]]
            rows = (np.arange(w.shape[0]).reshape(-1, heads.dim)[:, order] for w in (q, k))
            q, k = (w.take(own.ravel()) for w, own in zip((q, k), rows, strict=True))
        q_norm, k_norm = (
            RMSNorm(p.vector(name, heads.dim, lambda w: w[order]), p.eps)
            for name in ("attn_q_norm", "attn_k_norm")
        )
        weights, kv_cache = [p.weight(w) for w in (q, k, v)], KVCache(heads.keys, heads.dim, window)
        keys, values = (in_target.linear(self._context, w) for w in weights[1:])
        in_target.ops.append(AppendKV(keys, values, kv_cache, self._frequencies, k_norm))
        mixed = t.attention(
            *(t.linear(x, w) for w in weights),
            kv_cache=kv_cache,
            scale=self._scale,
            frequencies=self._frequencies,
            q_norm=q_norm,
            k_norm=k_norm,
            sight="own" if _causal(p, usually=bool(window)) else "step",
        )
        return t.linear(mixed, p.matrix("attn_output", p.width, mixed.width), wide=True)


def _context(t: Tracer, target: TargetModel, p: Parts) -> Value:
    """Records the target's own ops, with each tapped stream taken in as soon as it is there."""
    taps = _taps(target, p)

    def streams() -> Iterator[Value]:
        rest = iter(target.graph.ops)
        for stream in (target.landmarks.streams[tap] for tap in taps):
            while not t.ops or stream not in t.ops[-1].outputs:
                t.ops.append(next(rest))
            count = target.stream_count
            yield (
                t.record(MixStreams.of(stream, count))
                if count > 1
                else t.columns(stream, 0, p.width)
            )
        t.ops += rest

    mixed = joined_product(t, p, p.tensor("fc", p.width, len(taps) * p.width), streams())
    return t.rms_norm(mixed, p.norm("enc.output_norm"))


def _taps(target: TargetModel, p: Parts) -> list[int]:
    """The layers whose inputs it reads. GGUF names those, and config.json the layers before."""
    listed = p.config.get("target_layers", "target_layer_ids")
    numbers = listed and isinstance(listed, list) and all(type(n) is int for n in listed)
    if not numbers or listed != sorted(set(listed)) or listed[0] < 0:
        raise p.error(f"gives its target's layers as {quoted(listed)}: they must be rising numbers")
    taps = [n + (not p.gguf) for n in listed]
    layers = p.config.integer("num_target_layers", default=max(taps[-1], target.layers))
    target.check(p, "{} layers", max(layers, taps[-1]), target.layers)
    return taps


def _window(p: Parts) -> int:
    keys = "attention.sliding_window", "swa_window_size", "sliding_window"
    slides = p.kind(SLIDES, "attention.sliding_window_pattern", "layer_types", default=p.gguf)
    return p.integer(*keys, default=0, least=0) if slides or p.config.get("use_swa") else 0


def _causal(p: Parts, *, usually: bool) -> bool:
    """Whether a row sees no later row of the block. Files say so once, by layer, or not at all."""
    keys = "attention.causal", "is_causal", "causal"
    stated = p.config.get(*keys)
    if isinstance(stated, int):
        return bool(stated)
    return p.kind({True: True, False: False}, *keys, default=usually)
