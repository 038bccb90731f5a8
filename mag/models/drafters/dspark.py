"""DSpark: DFlash, with a bias on each row's logits from the token that was guessed before it."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import Value
from mag.models.drafters import dflash
from mag.models.drafters.target import TargetModel

_HF_NAMES = dflash.NAMES | {
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "conf_proj": "confidence_head.proj",
    "conf_proj.bias": "confidence_head.proj.bias",
}


def trace(target: TargetModel, checkpoint: Checkpoint) -> Graph:
    block = dflash.DraftBlock(target, checkpoint, _HF_NAMES, from_anchor=True)
    t, model = block.t, block.model
    model.config.expect("markov_head_type", "vanilla")
    model.skip("conf_proj", "conf_proj.bias")  # it estimates acceptance, which the engine measures
    rank = next(w.shape[-1] for name, w in checkpoint.tensors.items() if "markov_w1" in name)
    leading, following = model.table("markov_w1", rank), model.table("markov_w2", rank)
    picks: list[Value] = []
    for row in block.rows:
        before = t.embed(leading, ids=picks[-1]) if picks else t.row(t.embed(leading), 0)
        bonus = t.linear(t.columns(before, 0, rank), following, wide=True)
        picks.append(t.argmax(t.row(block.logits, row), bonus))
    return block.finish(picks)
