"""What there is to tune in a model, and how much each part matters."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mag.kernels import ops
from mag.kernels.backend import Config
from mag.kernels.cost import Cost, op_cost, step_cost
from mag.kernels.executor import Executor, task_key
from mag.kernels.fusion import FUSIONS
from mag.kernels.graph import Shape


@dataclass(frozen=True, eq=False)
class Task:
    """Ops that run the same code, at one size of step; with no `twins`, that step's fusions."""

    key: str
    twins: Sequence[ops.Op]
    shape: Shape
    depth: int  # tokens in each session while timing
    candidates: Sequence[Config]
    cost: Cost  # of one twin
    share: float  # of the step, estimated from costs
    worth: float  # its claim on the budget

    @property
    def name(self) -> str:
        return name_of(self.twins[0]) if self.twins else "fusions"


def name_of(op: ops.Op) -> str:
    match op:
        case ops.Linear():
            rows = sum(p.out.width * (2 if p.up else 1) for p in op.products)
            largest = max((p.weight for p in op.products), key=lambda weight: weight.size)
            return f"linear {largest.layout.name} {rows}x{op.x.width}"
        case ops.Experts():
            layouts = f"{op.up.layout.name}/{op.down.layout.name}"
            return f"experts {layouts} {op.ids.width} of {op.count}"
        case ops.Attention():
            return f"attention {op.heads}/{op.kv_heads}x{op.head_dim}"
        case ops.Delta():
            return f"delta {op.heads}x{op.key_dim}x{op.value_dim}"
        case ops.Scan():
            return f"scan {op.heads}x{op.state_dim}x{op.head_dim}"
    return type(op).__name__.lower()


def tasks_of(executor: Executor) -> list[Task]:
    """Those with a choice to make, the worthiest first. Fusions come after the main kernels."""
    on_cpu = executor.backend.name == "cpu"
    usual_depth, flops_a_byte = (2048, 20) if on_cpu else (32768, 150)
    tasks = []
    for shape in executor.shapes:
        depth = max(min(usual_depth // shape.sessions, executor.context - shape.tokens), 0)
        groups: dict[str, list[ops.Op]] = defaultdict(list)
        for op in executor.ops_for(shape, frozenset(FUSIONS)):
            if executor.at_home(op):
                groups[task_key(op, shape, executor.kv)].append(op)
        costs = {key: op_cost(twins[0], shape, depth, executor.kv) for key, twins in groups.items()}
        times = {
            key: len(groups[key]) * max(cost.bytes, cost.flops / flops_a_byte)
            for key, cost in costs.items()
        }
        for key, twins in groups.items():
            candidates = executor.backend.candidates(twins[0], shape, executor.kv)
            share = times[key] / sum(times.values())
            if len(candidates) > 1:
                worth = share * _use(shape, executor)
                tasks.append(Task(key, twins, shape, depth, candidates, costs[key], share, worth))
        if shape.tokens == 1 and shape.sessions <= 4 and executor.whole:
            tasks.append(_fusions(executor, shape, min(depth, 512), times))
    tasks = [task for task in tasks if len(task.candidates) > 1]
    return sorted(tasks, key=lambda task: -task.worth)


def _fusions(executor: Executor, shape: Shape, depth: int, keys: Iterable[str]) -> Task:
    """All of them, against all but each one that applies."""
    everything = frozenset(FUSIONS)
    fewest = len(executor.ops_for(shape, everything))
    applying = [f for f in FUSIONS if len(executor.ops_for(shape, everything - {f})) > fewest]
    candidates = [{name: int(name != left) for name in FUSIONS} for left in ("", *applying)]
    key = f"{shape.sessions}x{shape.tokens} fusions {digest_of(keys)}"
    cost = step_cost(executor.graph, shape, depth, executor.kv)
    return Task(key, (), shape, depth, candidates, cost, 1.0, 0.02 * _use(shape, executor))


def digest_of(keys: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:16]


def _use(shape: Shape, executor: Executor) -> float:
    """Roughly how much of an agent's waiting is spent in steps of this size."""
    if shape.tokens == 1:
        return math.pow(shape.sessions, -1.25)
    return 0.6 if shape.tokens == executor.token_buckets[-1] else 0.08
