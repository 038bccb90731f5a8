"""gpt-oss: attention with sinks and a short window in every other layer, and biased experts."""

from __future__ import annotations

from functools import partial

from mag.formats import Checkpoint
from mag.formats.tensor import Tensor, computed
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Value
from mag.kernels.ir.ops.expression import PRODUCT, UP, maximum, minimum, sigmoid
from mag.kernels.ir.weights import Weight
from mag.models.layers import QKV, SLIDES, attention, expert_count, expert_width, head_dim, route
from mag.models.parts import HF_NAMES, Parts
from mag.models.rope import Rope

ARCHITECTURES = dict.fromkeys(("gpt-oss", "gpt_oss"), "gpt_oss")

_NAMES = HF_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias mlp.experts.down_proj.bias",
}
# An expert's result is reported to pass float16's range, so it is worked out this much smaller.
_HEADROOM = 16.0


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, _NAMES), checkpoint.config
    c.expect("attention_bias", True)
    if not (model.gguf or c.get("rope_parameters", "rope_scaling")):
        raise model.error("has no rope_scaling in its settings")
    embedding, head = model.embedding_and_head()
    # Early GGUF files do not say that its YaRN is not truncated.
    rope = Rope.of(model, head_dim(model), base=1.5e5, truncate=not model.gguf)
    window = c.integer("attention.sliding_window", "sliding_window")

    x = t.embed(embedding)
    for index in range(c.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        slides = p.kind(
            SLIDES, "attention.sliding_window_pattern", "layer_types", default=index % 2 == 0
        )
        h = t.rms_norm(x, p.norm("attn_norm"))
        biased = *QKV, "attn_output"
        x = t.add(x, attention(t, p, h, rope, window=window * slides, biased=biased, sinks=True))
        h = t.rms_norm(x, p.norm("post_attention_norm"))
        x = t.add(x, _experts(t, p, h), scale=_HEADROOM)
    graph = t.finish(x, model.norm("output_norm"), head)
    model.check_all_used()
    return graph


def _experts(t: Tracer, p: Parts, x: Value) -> Value:
    count, inner = expert_count(p), expert_width(p)
    if not count:
        raise p.error("has no experts in its settings")
    limit = p.config.number("swiglu_limit", default=7.0)
    alpha = p.config.number("swiglu_alpha", default=1.702)
    gate_bias, up_bias = _hidden_biases(p, count, inner)
    gate, up = minimum(PRODUCT + gate_bias, limit), minimum(UP + up_bias, limit)
    hidden = gate * sigmoid(alpha * gate) * (maximum(up, -limit) + 1) * (1 / _HEADROOM)
    bias = p.vector("ffn_down_exps.bias", count * p.width, lambda b: b / _HEADROOM, rows=count)
    gates, ups, downs = map(p.weight, _stacks(p, count, inner))
    return t.experts(x, route(t, p, x, biased=True), gates, ups, downs, hidden, bias)


def _stacks(p: Parts, count: int, inner: int) -> list[Tensor]:
    """In safetensors, the rows of gate and up take turns, and floats are stored transposed."""
    if p.gguf or not p.has("ffn_gate_up_exps"):
        both = p.split("ffn_gate_up_exps", {"ffn_gate_exps": inner, "ffn_up_exps": inner}, count)
        return [*both, p.tensor("ffn_down_exps", count, p.width, inner)]

    def stack(name: str, rows: int, columns: int) -> Tensor:
        if p.quantised(name):
            return p.tensor(name, count, rows, columns)
        return p.tensor(name, count, columns, rows).transposed()

    fused = stack("ffn_gate_up_exps", 2 * inner, p.width)
    return [*map(fused.every_other_row, (0, 1)), stack("ffn_down_exps", p.width, inner)]


def _hidden_biases(p: Parts, count: int, inner: int) -> list[Weight]:
    size = count * inner
    if p.gguf or not p.has("ffn_gate_up_exps.bias"):
        return [p.vector(f"ffn_{name}_exps.bias", size, rows=count) for name in ("gate", "up")]
    fused = p.floats("ffn_gate_up_exps.bias", count, 2 * inner)
    halves = (partial(lambda at: fused.floats().ravel()[at::2], first) for first in (0, 1))
    return [computed(fused.name, (size,), half) for half in halves]
