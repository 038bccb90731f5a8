"""What there is to tune in a model, and how much each part matters."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.planning.cost import roofline_bytes, step_cost
from mag.kernels.planning.fusion import FUSIONS, applying, without_last
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config, task_key


@dataclass(frozen=True, eq=False)
class Task:
    """Ops that run the same code, at one size of step; with no `twins`, that step's fusions."""

    key: str
    twins: Sequence[ops.Op]
    shape: Shape
    depth: int  # tokens in each session while timing
    candidates: Sequence[Config]
    cost: ops.Cost  # of one twin
    share: float  # of the step, estimated from costs
    worth: float  # its claim on the budget
    overlaps: bool = False  # with its neighbours, so that its time alone can mislead

    @property
    def name(self) -> str:
        return self.twins[0].label if self.twins else "fusions"


def tasks_of(executor: Executor) -> list[Task]:
    """Those with a choice to make, the worthiest first. Fusions come after the main kernels."""
    usual_depth, kind = executor.backend.usual_depth, executor.backend.kind
    tasks, made = [], applying(without_last(executor.graph)) if executor.backend.fused else []
    for shape in executor.shapes.plain:
        depth = max(min(usual_depth // shape.sessions, executor.context - shape.tokens), 0)
        groups: dict[str, list[ops.Op]] = defaultdict(list)
        for op in executor.ops.of(shape, frozenset(FUSIONS)):
            if executor.runtime.at_home(op):
                groups[task_key(op, shape, executor.kv)].append(op)
        costs = {key: twins[0].cost(shape, depth, executor.kv) for key, twins in groups.items()}
        times = {key: len(groups[key]) * roofline_bytes(cost, kind) for key, cost in costs.items()}
        whole = shape.tokens == 1 and shape.sessions <= 4 and executor.split.whole  # is timed too
        for key, twins in groups.items():
            candidates = executor.backend.candidates(twins[0], shape, executor.kv)
            share = times[key] / sum(times.values())
            if len(candidates) > 1:
                worth = share * _use(shape, executor)
                facts = costs[key], share, worth, whole and kind == "gpu"
                tasks.append(Task(key, twins, shape, depth, candidates, *facts))
        if whole:
            tasks.append(_fusions(executor, shape, min(depth, 512), times, made))
    tasks = [task for task in tasks if len(task.candidates) > 1]
    return sorted(tasks, key=lambda task: -task.worth)


def _fusions(
    executor: Executor, shape: Shape, depth: int, keys: Collection[str], made: Sequence[str]
) -> Task:
    """All of them, against all but each one that is `made`."""
    candidates = [{name: int(name != left) for name in FUSIONS} for left in ("", *made)]
    key = f"{shape.sessions}x{shape.tokens} fusions {digest_of(keys)}"
    cost = step_cost(executor.graph, shape, depth, executor.kv)
    return Task(key, (), shape, depth, candidates, cost, 1.0, 0.02 * _use(shape, executor))


def digest_of(keys: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:16]


def _use(shape: Shape, executor: Executor) -> float:
    """Roughly how much of an agent's waiting is spent in steps of this size."""
    if shape.tokens == 1:
        return math.pow(shape.sessions, -1.25)
    return 0.6 if shape.tokens == executor.shapes.token_buckets[-1] else 0.08
