"""A catalog model's summary before its download: its family's own trace, over empty tensors."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from mag.formats import Quantize
from mag.formats.config import Config
from mag.formats.encodings import ENCODINGS, Encoding
from mag.formats.tensor import Tensor
from mag.kernels.ir import ops
from mag.kernels.ir.weights import KvType, Layout, RowTable, Weight
from mag.kernels.planning.layer_cost import fused_parts
from mag.library.catalog import CatalogEntry
from mag.library.summary import ModelSummary, weights_of
from mag.models import trace
from mag.models.parts import Outline

_FLOAT32 = ("ffn_gate_inp", "ssm_conv1d", "ple_conv1d", "shortconv.conv", "ssm_alpha", "ssm_beta")
_HEADER_BYTES = 44  # of a GGUF file, for each token of its vocabulary
_TABLE_BITS = 4.5  # of an n-gram table in IQ4_NL


@dataclass(frozen=True, eq=False)
class _Mixture(Layout):
    """A file mixes types, and its size tells only their mean. One trace serves every variant."""

    mean: list[float] = field(default_factory=lambda: [0.0])  # bits, in the variant at hand

    @property
    def bits_per_weight(self) -> float:
        return self.mean[0]


def summaries(
    entry: CatalogEntry, agents: int, kv: KvType, quantize: Quantize
) -> list[ModelSummary]:
    """For each of its `quants`."""
    mixture = _Mixture("mixed", 8, group=32)
    model = trace(_outline(entry, Encoding("mixed", mixture, 32, 0), quantize))
    parts = fused_parts(model.graph, _likeness)
    if not entry.files:
        return [ModelSummary.of(model, agents, kv, parts)]

    stored = Counter(weights_of(parts))
    if entry.mtp:  # about one more of the last layer
        stored.update({w for op in parts[-1] for w in op.find(Weight)})
    known = sum(w.nbytes * n for w, n in stored.items() if w.layout is not mixture)
    known += _HEADER_BYTES * model.graph.vocabulary
    mixed = sum(w.size * n for w, n in stored.items() if w.layout is mixture)
    unloaded = sum(math.prod(t.shape) for op in model.graph.ops for t in op.find(RowTable))
    found = []
    for quant, size in entry.files.items():
        on_disk = unloaded * entry.table_bits.get(quant, _TABLE_BITS)
        mixture.mean[0] = (8 * (size - known) - on_disk) / mixed
        found.append(ModelSummary.of(replace(model, quant=quant), agents, kv, parts))
    return found


def _outline(entry: CatalogEntry, mixed: Encoding, quantize: Quantize) -> Outline:
    def invent(name: str, shape: tuple[int, ...]) -> Tensor:
        encoding = mixed
        if not entry.files:
            encoding = ENCODINGS["BF16"]
        elif len(shape) == 1 or name.startswith(_FLOAT32) or name.endswith(".bias"):
            encoding = ENCODINGS["F32"]
        elif entry.fine_trunk and len(shape) == 2:
            encoding = ENCODINGS["Q8_0"]
        return Tensor(name, shape, encoding, _absent)

    path, kept = Path(entry.id), "none" if entry.files else quantize
    return Outline(
        path=path,
        format="hf",
        architecture=entry.config["model_type"],
        config=Config(path, {"rms_norm_eps": 1e-6, **entry.config}),
        tensors={},
        quantize=kept,
        quant="BF16" if kept == "none" else kept,
        identity="",
        sampling_defaults={},
        load_tokenizer=_absent,
        invent=invent,
    )


def _absent(*_: int) -> NoReturn:
    raise LookupError("a stand-in has shapes only")


def _likeness(op: ops.Op) -> object:
    """Fusing and costing every layer of every model would take seconds: one of a kind will do."""
    if isinstance(op, ops.Attention):
        return type(op), op.kv_cache.window
    return op.gemms[0].weight.shape if isinstance(op, ops.Linear) else type(op)
