"""Fits a LoRA adapter to a traced model. Either may be in either format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import numpy as np

from mag.errors import MagError, quoted
from mag.formats import Checkpoint
from mag.formats.adapter import AdapterFiles, Factors
from mag.formats.encodings import FLOAT_NAMES
from mag.formats.origin import Format, Order, Origin, Source
from mag.formats.tensor import Floats, Tensor
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.lora import Adapter, LowRank
from mag.kernels.ir.ops import Linear
from mag.kernels.ir.weights import Weight
from mag.models import FAMILIES
from mag.models.parts import HF_ROOTS

MOST_RANK = 512
_LARGEST = float(np.finfo(np.float16).max)


def fit_adapter(files: AdapterFiles, base: Checkpoint, graph: Graph) -> Adapter:
    """It reads the adapter through. One with any part that would go unused is refused."""
    family = FAMILIES[base.architecture][0].replace("smolvlm", "llama")
    if files.architecture and FAMILIES.get(files.architecture, ("",))[0] != family:
        made = f"a {quoted(files.architecture)} model"
        raise MagError(f"{files.path} is an adapter for {made}, and {base.label} is {family}")
    targets: dict[str, list[tuple[Weight, Source]]] = defaultdict(list)
    for weight, source in _matrices(graph, files.format):
        for name in source.names:
            targets[name].append((weight, source))
    adapter: dict[Weight, LowRank] = {}
    for module, factors in files.factors.items():
        root = next((root for root in HF_ROOTS if module.startswith(root)), "")
        found = targets.get(module.removeprefix(root), [])
        if not _changes_anything(files, module, factors):  # as for a vision tower left untrained
            continue
        _check_fit(files, module, factors, [source for _, source in found])
        adapter |= {weight: _low_rank(factors, source) for weight, source in found}
    return adapter


def _matrices(graph: Graph, format: Format) -> Iterator[tuple[Weight, Source]]:
    """Those of the layers' linear ops."""
    for op in graph.ops:
        if isinstance(op, Linear) and not op.x.per_session:
            weight = op.gemms[0].weight
            if source := cast(Origin, weight.origin or {}).get(format):
                yield weight, source


def _check_fit(files: AdapterFiles, module: str, factors: Factors, sources: list[Source]) -> None:
    shape, rank = (factors.b.shape[-2], factors.a.shape[-1]), factors.b.shape[-1]
    if sources and shape != sources[0].shape:
        raise MagError(
            f"{files.path} was made for another model: its {quoted(module)} is {quoted(shape)}, "
            f"and this model's is {quoted(sources[0].shape)}"
        )
    reached = np.zeros(shape[0], bool)
    for source in sources:
        reached[_index(source.rows)] = True
    if not reached.all() or len(factors.a.shape) > 2:
        raise MagError(
            f"{files.path} changes {quoted(module)}, which is not among this model's linear "
            "layers: if it is the adapter's own base, merge the two and serve that"
        )
    if rank > MOST_RANK:
        raise MagError(f"{files.path} has rank {rank}, and at most {MOST_RANK} is supported")


def _changes_anything(files: AdapterFiles, module: str, factors: Factors) -> bool:
    """A number that is not finite would reach the sessions of other adapters too."""
    a, b = np.abs(_floats(factors.a)).max(), np.abs(_floats(factors.b)).max() * abs(factors.scale)
    if not (a <= _LARGEST and b <= _LARGEST):
        problem = f"has numbers for {quoted(module)} that are too large or not finite"
        raise MagError(f"{files.path} {problem}: its training may have diverged")
    return bool(a and b)


def _low_rank(factors: Factors, source: Source) -> LowRank:
    return LowRank(
        factors.b.shape[-1],
        lambda: _floats(factors.a)[:, _index(source.columns)],
        lambda: _floats(factors.b)[_index(source.rows)] * factors.scale,
    )


def _index(order: Order | None) -> Order | slice:
    return slice(None) if order is None else order


def _floats(tensor: Tensor) -> Floats:
    if tensor.encoding.name in FLOAT_NAMES:
        return tensor.floats()
    import torch

    return tensor.weight().read(0, tensor.shape[0], torch.device("cpu")).dequantise().numpy()
