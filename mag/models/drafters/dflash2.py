"""DFlash2: DFlash with a short convolution round each sub-layer, and a walk over likely tokens."""

from __future__ import annotations

from collections.abc import Callable

from mag.formats import Checkpoint
from mag.formats.tensor import computed
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import DynamicConv, Value
from mag.models.drafters import dflash
from mag.models.drafters.target import TargetModel
from mag.models.parts import Parts

_HF_NAMES = dflash.NAMES | {
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
}
_MOST_CANDIDATES = 16  # what `Argmax` takes


def trace(target: TargetModel, checkpoint: Checkpoint) -> Graph:
    """Of a row's likeliest tokens, it takes the one that best follows the token before."""
    block = dflash.DraftBlock(target, checkpoint, _HF_NAMES, around=_convolved)
    t, model = block.t, block.model
    model.config.expect("final_logit_softcapping", 0)
    rank, among = (
        model.integer("selector_rank"),
        min(model.integer("selector_top_k"), _MOST_CANDIDATES),
    )
    gates = t.linear(block.hidden, model.matrix("selector_hidden", rank, model.width))
    leading, following = (model.table(f"selector_{s}", rank) for s in ("predecessor", "successor"))
    picks: list[Value] = []
    for row in block.rows:
        before = t.embed(leading, ids=picks[-1]) if picks else t.row(t.embed(leading), 0)
        bonus = t.linear(t.activate(before, "linear", t.row(gates, row)), following, wide=True)
        picks.append(t.argmax(t.row(block.logits, row), bonus, among))
    return block.finish(picks)


def _convolved(t: Tracer, p: Parts, name: str, inner: Callable[[Value], Value], x: Value) -> Value:
    """The sub-layer's input decides the taps of both convolutions: before it, and after."""
    taps, group = p.integer("conv_kernel_size"), p.integer("conv_group_size")
    if p.width % group:
        raise p.error(f"has convolutions in groups of {group}, which do not divide {p.width}")
    bases = p.floats(f"{name}_conv_base", 2, taps, p.width)
    changes = p.runs(f"{name}_conv_proj", [taps * p.width // group] * 2)

    def blend(y: Value, side: int) -> Value:
        base = computed(bases.name, (taps * p.width,), lambda: bases.floats().reshape(2, -1)[side])
        return t.record(DynamicConv.of(y, base, t.linear(x, p.weight(changes[side]))))

    return blend(inner(blend(x, 0)), 1)
