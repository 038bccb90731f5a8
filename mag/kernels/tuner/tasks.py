"""What there is to tune in a model, and how much each part matters."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    stages: Sequence[int] = (0,)  # of alike devices, that run it. It is measured on the first

    @property
    def name(self) -> str:
        return self.twins[0].label if self.twins else "fusions"


def alike_stages(executor: Executor) -> dict[str, list[int]]:
    """By their devices' fingerprint. They share their results."""
    stages = defaultdict(list)
    for number, (backend, _) in enumerate(executor.stages):
        stages[backend.fingerprint].append(number)
    return stages


def tasks_of(executor: Executor) -> list[Task]:
    """Those with a choice to make, the worthiest first. Fusions come after the main kernels."""
    made = applying(without_last(executor.graph)) if executor.backend.fused else []
    tasks = [
        task
        for stages in alike_stages(executor).values()
        for shape in executor.shapes.plain
        for task in _tasks_on(executor, stages, shape, made)
        if len(task.candidates) > 1
    ]
    return sorted(tasks, key=lambda task: -task.worth)


def _tasks_on(
    executor: Executor, stages: Sequence[int], shape: Shape, made: Sequence[str]
) -> Iterator[Task]:
    backend, kv = executor.stages[stages[0]][0], executor.kv
    if shape.tokens > backend.token_buckets[-1]:  # a GPU's, which a CPU would take seconds to try
        return
    depth = max(min(backend.usual_depth // shape.sessions, executor.context - shape.tokens), 0)
    steps = executor.ops.of(shape, frozenset(FUSIONS))
    groups: dict[str, list[tuple[int, ops.Op]]] = defaultdict(list)
    for op, stage in zip(steps, executor.runtime.places(steps), strict=True):
        if stage is not None and stage in stages:
            groups[task_key(op, shape, kv)].append((stage, op))
    costs = {key: group[0][1].cost(shape, depth, kv) for key, group in groups.items()}
    times = {key: len(groups[key]) * roofline_bytes(costs[key], backend.kind) for key in groups}
    whole = shape.tokens == 1 and shape.sessions <= 4 and executor.split.whole  # is timed too
    for key, group in groups.items():
        own = sorted({stage for stage, _ in group})
        twins = [op for stage, op in group if stage == own[0]]
        share = times[key] / sum(times.values())
        facts = costs[key], share, share * _use(shape, executor), whole and backend.kind == "gpu"
        yield Task(key, twins, shape, depth, backend.candidates(twins[0], shape, kv), *facts, own)
    if whole:
        yield _fusions(executor, shape, min(depth, 512), times, made)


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
