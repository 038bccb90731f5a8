"""What `mag models` needs to know of a model, from its op graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mag.kernels.backends import select
from mag.kernels.backends.spec import BackendSpec
from mag.kernels.ir.weights import KvType, Layout, Weight
from mag.kernels.planning.cost import ModelCost
from mag.kernels.planning.device import DeviceProfile
from mag.kernels.planning.layer_cost import Part, fused_parts
from mag.models import Model
from mag.models.pooling import Task


@dataclass(frozen=True)
class ModelSummary:
    """A model's family and size, and its cost for some number of agents."""

    family: str
    quant: str
    context: int  # the length that it was trained for
    parameters: int
    cost: ModelCost  # with its weights as its file has them
    growth: Mapping[str, float]  # of its weights as each backend holds them, by its `--device`
    task: Task = "generate"

    @classmethod
    def of(cls, model: Model, agents: int, kv: KvType, parts: Sequence[Part] = ()) -> ModelSummary:
        """`parts` are the graph's `fused_parts`, from a caller that has them."""
        parts, sizes = parts or fused_parts(model.graph), Counter[Layout]()
        for weight, count in weights_of(parts).items():
            sizes[weight.layout] += count * weight.size
        cost = ModelCost.of(model.graph, kv, agents, parts)
        growth = {spec.device: _growth(sizes, spec) for spec in select.SPECS}
        task: Task = model.pooling.task if model.pooling else "generate"
        return cls(model.family, model.quant, model.context, sizes.total(), cost, growth, task)

    def cost_on(self, device: DeviceProfile) -> ModelCost:
        """With its weights at the size that they have there."""
        growth = self.growth[select.spec_of(device.id).device]
        return self.cost if growth == 1 else self.cost.grown(growth)


def weights_of(parts: Sequence[Part]) -> dict[Weight, int]:
    """Each with the number of layers that it stands for. A tied head counts once."""
    counts = Counter(parts)
    return {w: count for part, count in counts.items() for op in part for w in op.find(Weight)}


def _growth(sizes: Mapping[Layout, int], spec: BackendSpec) -> float:
    held = sum(
        n * (spec.bits_per_weight(each) or each.bits_per_weight) for each, n in sizes.items()
    )
    return held / sum(n * each.bits_per_weight for each, n in sizes.items())
