"""Whether the tuner finds the best known steps on a GPU, from defaults that are wrong for it.

python bench/tuning.py MODEL [--start poor sm_86 usual] [--step 1x1@4096 ...] [--seconds 60]

The best known steps are those of the usual defaults, on the card that they were chosen on. `poor`
turns each op's list of candidates round. `sm_86` puts an RTX 3090's default at its head. Results
go to a new `MAG_HOME` unless one is set. Later starts find the kernels that earlier ones compiled.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest.mock import patch

from kernel_times import load, parse_step, whole_step

from mag.kernels.backends.triton.core.launch import Card
from mag.kernels.backends.triton.core.registry import CANDIDATES
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import Op
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config
from mag.kernels.tuner.search import Tuner

Candidates = Callable[[Op, Shape, KvType], Sequence[Config]]
STEPS = "1x1@4096", "1x1@65536", "4x1@16384", "16x1@4096", "1x4096@32768"
RTX_3090 = Card(86, 82, 101_376)


def starting_from(start: str, usual: Candidates) -> Candidates:
    def candidates(op: Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        own = list(usual(op, shape, kv))
        if start == "sm_86":
            first = CANDIDATES[op](op, shape, kv, RTX_3090)[0]
            return [first, *(config for config in own if config != first)]
        return own[::-1] if start == "poor" else own

    return candidates


def step_times(executor: Executor, steps: Sequence[tuple[Shape, int]]) -> list[float]:
    for shape in executor.shapes.plain:
        executor.forget(shape)
        executor.compile(shape)
    for shape in executor.shapes.plain:
        executor.build(shape)
    return [whole_step(executor, shape, depth, shape.tokens) for shape, depth in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    starts = ["poor", "sm_86", "usual"]
    parser.add_argument("--start", nargs="+", choices=starts, default=starts)
    parser.add_argument("--step", nargs="+", default=STEPS, help="SESSIONSxTOKENS@DEPTH")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    steps = list(map(parse_step, args.step))
    with tempfile.TemporaryDirectory() as home:
        os.environ.setdefault("MAG_HOME", home)
        executor = load(args.model, args.device, max(shape.sessions for shape, _ in steps))
        backend, best = executor.backend, step_times(executor, steps)
        print(f"{'':16}", *(f"{step:>13}" for step in args.step))
        print(f"{'best known, us':16}", *(f"{seconds * 1e6:13.0f}" for seconds in best))

        def show(title: str) -> None:
            ratios = (a / b for a, b in zip(step_times(executor, steps), best, strict=True))
            print(f"{title:16}", *(f"{ratio:13.3f}" for ratio in ratios), flush=True)

        for start in args.start:
            executor.runtime.configs.clear()
            executor.ops.fusions.clear()
            with patch.object(backend, "candidates", starting_from(start, backend.candidates)):
                show(start)
                tuner = Tuner(executor, args.seconds, afresh=True)
                while tuner.step():
                    pass
                show(f"{start}, tuned")
            progress = tuner.progress
            tried = sum(task.tried for task in progress.tasks)
            print(
                f"  {progress.done} of {progress.total} kernels and {tried} of "
                f"{sum(task.candidates for task in progress.tasks)} candidates, "
                f"in {progress.seconds_used:.0f} s"
            )
        backend.close()


if __name__ == "__main__":
    main()
