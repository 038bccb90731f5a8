"""Qwen3.5 and 3.6, dense and MoE: Gated DeltaNet layers, with gated attention every few."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mag.formats import Checkpoint
from mag.formats.origin import Order
from mag.formats.tensor import Floats, Tensor
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Attention, CausalConv1d, KVCache, RMSNorm, Value
from mag.kernels.ir.ops.sparse_attention import SparseAttention
from mag.models.layers import AttentionHeads, expert_count, mlp, routed_experts
from mag.models.parts import HF_NAMES, Parts
from mag.models.rope import Rope

ARCHITECTURES = {
    **dict.fromkeys(("qwen35", "qwen3_5", "qwen3_5_text"), "qwen35"),
    **dict.fromkeys(("qwen35moe", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen35moe"),
}

NAMES = HF_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
RECURS: dict[object, bool] = {
    **dict.fromkeys(("linear_attention", True), True),
    **dict.fromkeys(("full_attention", False), False),
}


class DeltaNetHeads(NamedTuple):
    """The numbers of a DeltaNet layer's key and value heads, and their widths."""

    keys: int
    key_dim: int
    values: int
    dim: int

    @property
    def width(self) -> int:
        return self.values * self.dim

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.keys * self.key_dim + self.width

    def tiled(self, count: int) -> Order:
        """So many rows of the value heads, with the key heads taking turns."""
        return (
            np.arange(count).reshape(self.keys, self.values // self.keys, -1).swapaxes(0, 1).ravel()
        )


class DeltaNetInputs(NamedTuple):
    """The matrices that lead into a DeltaNet layer."""

    qkv: Tensor
    z: Tensor
    beta: Tensor
    alpha: Tensor
    retiled: bool  # in GGUF, the value heads take the key heads in turn, and not in runs


def trace(checkpoint: Checkpoint) -> Graph:
    return decoder(Parts(checkpoint, NAMES), delta_inputs)


def decoder(model: Parts, inputs: Callable[[Parts, DeltaNetHeads], DeltaNetInputs]) -> Graph:
    t, c = Tracer(), model.config
    c.expect("attn_output_gate", True)
    blocks = c.integer("block_count", "num_hidden_layers")
    layers = blocks - c.integer("nextn_predict_layers", default=0, least=0)
    embedding, head = model.embedding_and_head()
    rope = rope_of(model)

    x = t.embed(embedding)
    for index in range(layers):
        p = model.layer(index)
        t.layer_input(x)
        h = t.rms_norm(x, norm(p, "attn_norm"))
        mixed = delta_net(t, p, h, inputs) if recurrent(p) else gated_attention(t, p, h, rope)
        x = feed_forward(t, p, t.add(x, mixed))
    graph = t.finish(x, norm(model, "output_norm"), head)
    model.check_all_used(spare_layers=range(layers, blocks))  # those predict further tokens
    return graph


def norm(p: Parts, name: str, size: int | None = None, times: Floats | float = 1) -> RMSNorm:
    """Norms multiply by 1 + w. GGUF stores the sum."""
    return p.norm(name, size, offset=0 if p.gguf else 1, times=times)


def rope_of(p: Parts) -> Rope:
    return Rope.of(p, p.integer("attention.key_length", "head_dim"), share=0.25)


def feed_forward(t: Tracer, p: Parts, x: Value) -> Value:
    """A layer's second half, from the residual stream to the residual stream."""
    h = t.rms_norm(x, norm(p, "post_attention_norm"))
    if not expert_count(p):
        return t.add(x, mlp(t, p, h))
    shared, gate = shared_expert(t, p, h)
    return t.add(t.add(x, shared, gate=gate), routed_experts(t, p, h))


def shared_expert(t: Tracer, p: Parts, h: Value) -> tuple[Value, Value]:
    """Its result, and the logit of its gate."""
    inner = p.integer("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
    return mlp(t, p, h, inner, "_shexp"), t.linear(h, p.row("ffn_gate_inp_shexp"), wide=True)


def recurrent(p: Parts, kinds: Mapping[object, bool] = RECURS) -> bool:
    usual = (p.index + 1) % p.integer("full_attention_interval", default=4) != 0
    return p.kind(kinds, "attention.recurrent_layers", "layer_types", default=usual)


def gated_attention(
    t: Tracer, p: Parts, x: Value, rope: Rope, blocks: tuple[Value, int] | None = None
) -> Value:
    """`blocks` makes it sparse: those that an indexer has chosen, and the tokens in each."""
    heads = AttentionHeads.of(p)
    queries, keys = heads.queries * heads.dim, heads.keys * heads.dim
    both, k, v = p.split("attn_qkv", {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys})
    rows = np.arange(2 * queries).reshape(-1, 2, heads.dim)  # each head's query, then its gate
    q, gate = (both.take(rows[:, half].ravel()) for half in (0, 1))
    op = Attention.of(
        *(t.linear(x, p.weight(w)) for w in (q, k, v)),
        kv_cache=KVCache(heads.keys, heads.dim),
        scale=heads.dim**-0.5,
        frequencies=rope.frequencies,
        q_norm=norm(p, "attn_q_norm", heads.dim, rope.query_gains()),
        k_norm=norm(p, "attn_k_norm", heads.dim),
        gate=t.linear(x, p.weight(gate)),
    )
    if blocks and (heads.dim > 256 or heads.queries > 64 * heads.keys):
        raise p.error(f"has sparse attention with {heads}, which is not supported")
    mixed = t.record(SparseAttention.within(op, *blocks) if blocks else op)
    return t.linear(mixed, p.matrix("attn_output", p.width, queries))


def delta_inputs(p: Parts, heads: DeltaNetHeads) -> DeltaNetInputs:
    """GGUF reorders the value heads, and `ssm_out` cannot be ordered back."""
    qkv, z = p.split("attn_qkv_gate", {"attn_qkv": heads.channels, "attn_gate": heads.width})
    beta, alpha = p.split("ssm_beta_alpha", dict.fromkeys(("ssm_beta", "ssm_alpha"), heads.values))
    before = heads.channels - heads.width
    qkv = p.converted(qkv, np.r_[:before, before + heads.tiled(heads.width)])
    z, beta, alpha = (p.converted(each, heads.tiled(each.shape[0])) for each in (z, beta, alpha))
    return DeltaNetInputs(qkv, z, beta, alpha, retiled=True)


def delta_net(
    t: Tracer,
    p: Parts,
    x: Value,
    inputs: Callable[[Parts, DeltaNetHeads], DeltaNetInputs],
    *,
    sigmoid_gate: bool = False,
) -> Value:
    keys = p.integer("ssm.group_count", "linear_num_key_heads")
    values = p.integer("ssm.time_step_rank", "linear_num_value_heads")
    key_dim = p.integer("ssm.state_size", "linear_key_head_dim")
    dim = p.integer("ssm.inner_size") // values if p.gguf else p.integer("linear_value_head_dim")
    taps = p.integer("ssm.conv_kernel", "linear_conv_kernel_dim")
    if values % keys or key_dim % 32 or dim % 32:
        raise p.error(
            f"has DeltaNet layers of {keys} key heads of {key_dim} and {values} value heads "
            f"of {dim}, which is not supported"
        )
    heads = DeltaNetHeads(keys, key_dim, values, dim)
    qkv, z, beta, alpha, retiled = inputs(p, heads)
    conv = CausalConv1d(p.taps("ssm_conv1d", heads.channels, taps))
    mixed = t.delta(
        t.conv(t.linear(x, p.weight(qkv)), conv),
        t.linear(x, p.weight(z)),
        t.linear(x, p.weight(alpha, exact=True), wide=True),
        t.linear(x, p.weight(beta, exact=True), wide=True),
        decay=p.vector("ssm_a", values, lambda a: a if p.gguf else -np.exp(a)),
        bias=p.vector("ssm_dt.bias", values),
        norm=p.norm("ssm_norm", dim),
        key_heads=keys,
        tiled=retiled and p.gguf,
        sigmoid_gate=sigmoid_gate,
    )
    out = p.tensor("ssm_out", p.width, heads.width)
    out = p.converted(out, columns=heads.tiled(heads.width) if retiled else None)
    return t.linear(mixed, p.weight(out))
