"""The cost model: the memory that a model takes on a device, and the time of its steps.

`mag models`, the placer and the context estimate all ask it. Nothing here needs torch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import Cost, Op
from mag.kernels.ir.weights import KvType
from mag.kernels.planning.device import (
    ASSISTING_OPS,
    CONSTANTS,
    CROSSING_SECONDS,
    DeviceKind,
    DeviceProfile,
)
from mag.kernels.planning.layer_cost import LayerCost, Part, fused_parts

_TOKEN_TABLE_BYTES = 16 * 12  # for each token of the vocabulary: 16 sessions' logits and penalties


class Place(NamedTuple):
    """The devices of a layer and of its experts, by their numbers."""

    device: int
    experts: int
    offloaded: bool = False  # the experts are a level below their device, behind its cache


HOME = Place(0, 0)


class StepTimes(NamedTuple):
    """The seconds of a decode step, and of a token in a prefill."""

    decode: float
    prefill: float


@dataclass(frozen=True)
class ModelCost:
    """What a model asks of any devices, for some sessions that decode together."""

    rest: LayerCost  # the embedding, the head and a drafter
    layers: tuple[LayerCost, ...]
    row_bytes: int = 0  # of 16-bit activations, in the op that needs the most
    vocabulary: int = 0

    @classmethod
    def of(
        cls, graph: Graph, kv: KvType, sessions: int = 1, parts: Sequence[Part] = ()
    ) -> ModelCost:
        """`parts` are the graph's `fused_parts`, from a caller that has them."""
        rest, *layers = parts or fused_parts(graph)
        drafts = tuple(op for draft in graph.drafts for op in draft.ops)
        costs = {layer: LayerCost.of(layer, kv, sessions) for layer in dict.fromkeys(layers)}
        steps = (op for part in (rest, *costs) for op in part)
        rows = (op for op in steps if not any(value.per_session for value in op.outputs))
        return cls(
            LayerCost.of(rest, kv, sessions, drafts),
            tuple(costs[layer] for layer in layers),
            max(map(_row_bytes, rows)),
            graph.vocabulary,
        )

    @cached_property
    def total(self) -> LayerCost:
        """All its parts as one."""
        *numbers, attended = zip(self.rest, *self.layers, strict=True)
        return LayerCost._make([*map(sum, numbers), sum(attended, ())])

    @property
    def weight_bytes(self) -> int:
        return round(self.total.dense + self.total.experts)

    def grown(self, factor: float) -> ModelCost:
        """On a backend that holds the weights at `factor` times their size."""

        def grow(part: LayerCost) -> LayerCost:
            sizes = ("dense", "experts", "dense_read", "experts_read")
            return part._replace(**{name: factor * getattr(part, name) for name in sizes})

        layers = {layer: grow(layer) for layer in set(self.layers)}
        return replace(
            self, rest=grow(self.rest), layers=tuple(map(layers.__getitem__, self.layers))
        )

    def scratch_bytes(self, device: DeviceProfile) -> int:
        """All but weights and sessions: a prefill's activations, token tables, code and driver."""
        c = device.constants
        activations = c.chunk * c.activation_width * self.row_bytes
        tables = _TOKEN_TABLE_BYTES * self.vocabulary
        return activations + tables + c.workspace_bytes + device.driver_bytes

    def room(self, device: DeviceProfile) -> int:
        """The bytes that the device has for weights, sessions and a cache of experts."""
        return max(0, device.memory_bytes - self.scratch_bytes(device))

    def memory_bytes(self, device: DeviceProfile, context: int) -> int:
        """Whole on the device, with every session at `context` tokens."""
        return round(self.total.size(context)) + self.scratch_bytes(device)

    def longest_context(self, device: DeviceProfile, most: int) -> int:
        """The tokens that each session can hold. Zero if the weights do not fit."""
        room = device.memory_bytes - self.memory_bytes(device, 0)
        pages = int(room // self.total.page) if self.total.page else most
        return min(most, pages * PAGE_TOKENS) if room >= 0 else 0

    def step_times(
        self,
        devices: Sequence[DeviceProfile],
        context: int,
        places: Sequence[Place] = (),
        cached: Sequence[float] = (),
    ) -> StepTimes:
        """With each layer at its place, or else all on the first device.

        `cached` is the share of its offloaded experts that each device holds. Routing is taken
        to be even. A real model's is not, and then the caches do better.
        """
        home, places = devices[0], places or [HOME] * len(self.layers)
        stops = [0, *(n for p in places for n in (p.device, p.experts, p.device)), 0]
        decode = CROSSING_SECONDS * sum(a != b for a, b in pairwise(stops))
        decode += self.rest.decode_seconds(context, home, home)
        prefill = 0.0  # the head sees only one token of a prompt
        for (place, layer), count in Counter(zip(places, self.layers, strict=True)).items():
            pair = devices[place.device], devices[place.experts]
            missed = 1 - cached[place.experts] if place.offloaded else 0
            decode += count * layer.decode_seconds(context, *pair, missed)
            if place.offloaded:  # one op picks the cache's slots, and one fetches the misses
                c = pair[1].constants
                light = 1 + ASSISTING_OPS * bool(pair[1].assist)
                decode += count * (light * c.light_op_seconds + c.heavy_op_seconds)
            prefill += count * layer.prefill_seconds(home.constants.chunk, *pair, missed)
        return StepTimes(decode, prefill)

    def decode_rate(self, device: DeviceProfile, context: int) -> float | None:
        """Tokens a second for each session, whole on the device, if its bandwidth is known."""
        return 1 / self.step_times([device], context).decode if device.bandwidth else None


def step_cost(graph: Graph, shape: Shape, depth: int, kv: KvType) -> Cost:
    """The least that a step of any shape must move and compute."""
    costs = [op.cost(shape, depth, kv) for op in graph.ops]
    return Cost(sum(cost.bytes for cost in costs), sum(cost.flops for cost in costs))


def roofline_bytes(cost: Cost, kind: DeviceKind) -> float:
    """An op's least time on a typical device, as the bytes that could be read in it."""
    return max(cost.bytes, cost.flops / CONSTANTS[kind].flops_a_byte)


def _row_bytes(op: Op) -> int:
    return round(op.activation_bytes(Shape(1, 1))) + op.temporary_row_bytes
