"""Where a step's time goes on a GPU: each kind of op alone, against its limit, and the whole step.

python bench/kernel_times.py MODEL --step 1x1@4096 1x4096@32768 [--candidates] [--drafts 4]
python bench/kernel_times.py MODEL --step 1x1@4096 --profile
python bench/kernel_times.py MODEL --device vulkan
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from operator import itemgetter
from pathlib import Path

import torch

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels.backends.select import open_backend
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import DEFAULT_KV
from mag.kernels.runtime.backend import Backend
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.harness import Harness
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Program, Row, task_key
from mag.kernels.tuner.search import Tuner
from mag.models import trace


def best_of(backend: Backend, program: Program) -> float:
    return min(backend.seconds(program) for _ in range(3))


def random_steps(executor: Executor, shape: Shape, depth: int, count: int) -> tuple[Program, int]:
    """So many steps that run and sample `count` tokens a session, over pages filled with noise."""
    each, repeats = -(-(depth + shape.tokens + 64) // PAGE_TOKENS), 40 if count <= 16 else 1
    for pool, items in ((executor.pages, each), (executor.states, 1)):
        pool.hold(range(items * shape.sessions))
        pool.fill_with_noise(items * shape.sessions)
    tokens = torch.randint(executor.graph.vocabulary, (repeats, shape.sessions, count))
    steps = [[Row(slot, row) for slot, row in enumerate(step)] for step in tokens.tolist()]

    def run() -> None:
        for slot in range(shape.sessions):
            executor.tables.open(slot, depth, Sampling(top_k=20, top_p=0.95))
            executor.tables.map_pages(slot, 0, range(slot * each, (slot + 1) * each))
        for rows in steps:
            executor.run(rows, shape)
            executor.sample()

    return run, repeats


def whole_step(executor: Executor, shape: Shape, depth: int, count: int) -> float:
    """The seconds of one."""
    run, repeats = random_steps(executor, shape, depth, count)
    return best_of(executor.backend, run) / repeats


def by_kernel(executor: Executor, shape: Shape, depth: int) -> None:
    """Within whole steps on CUDA. Kernels overlap, so each counts from the end of the last."""
    run, repeats = random_steps(executor, shape, depth, shape.tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        executor.backend.fence().wait()
    with tempfile.NamedTemporaryFile("r", suffix=".json", encoding="utf-8") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_bytes())["traceEvents"]
    kernels = sorted((each for each in events if each.get("cat") == "kernel"), key=itemgetter("ts"))
    times: dict[str, list[float]] = defaultdict(list)
    reached = kernels[0]["ts"]
    for kernel in kernels:
        facts, end = kernel["args"], max(kernel["ts"] + kernel["dur"], reached)
        sizes = f"{facts['grid']} x {facts['block'][0]}, {facts['registers per thread']} registers"
        times[f"{kernel['name'][:24]:24} {sizes}"].append(end - reached)
        reached = end
    for name, each in times.items():
        if len(each) >= repeats:
            print(f"  {name:64} {len(each) // repeats:3} x {statistics.mean(each):7.1f} us")


def by_op(executor: Executor, shape: Shape, depth: int, every_candidate: bool) -> None:
    backend, kv = executor.backend, executor.kv
    groups: dict[str, list[ops.Op]] = defaultdict(list)
    for op in executor.ops.of(shape):
        groups[task_key(op, shape, kv)].append(op)
    for key, twins in groups.items():
        candidates = backend.candidates(twins[0], shape, kv)
        configs = (
            candidates if every_candidate else [executor.runtime.configs.get(key, candidates[0])]
        )
        timed = twins if shape.tokens <= 16 else twins[:2]
        harness = Harness(
            backend, timed, executor.runtime.weights, shape, kv=kv, context=depth + shape.tokens
        )
        with closing(harness):
            for config in configs:
                harness.compile(config)
            cost = twins[0].cost(shape, depth, kv)
            for config in configs:
                try:
                    each = best_of(backend, harness.timed(config, depth)) / len(timed)
                except MagError as error:
                    print(f"  {twins[0].label:28} {config}: {error}")
                    continue
                print(
                    f"  {twins[0].label:28} {len(twins):2} x {each * 1e6:7.1f} us"
                    f" {cost.bytes / each / 1e9:5.0f} GB/s {cost.flops / each / 1e12:4.0f} TFLOP/s",
                    *(f"{name}={value}" for name, value in config.items()),
                    flush=True,
                )


def chunking_divergence(executor: Executor, length: int = 1100) -> list[float]:
    """KL of the last logits, from prefilling token by token to each larger size of step."""
    tokens, logits = torch.randint(executor.graph.vocabulary, (length,)).tolist(), []
    pages = range(-(-length // PAGE_TOKENS))
    executor.pages.hold(pages)
    executor.states.hold([0])
    for chunk in (1, *executor.shapes.token_buckets):
        executor.tables.open(0, 0, Sampling())
        executor.tables.map_pages(0, 0, pages)
        for at in range(0, length, chunk):
            executor.forward([Row(0, tokens[at : at + chunk], False)])
            executor.sample()
        logits.append(executor.logits()[0, 0].log_softmax(0))
    return [float((logits[0].exp() * (logits[0] - other)).sum()) for other in logits[1:]]


def load(path: Path, device: str, slots: int) -> Executor:
    graph, backend, start = trace(open_checkpoint(path)).graph, open_backend(device), time.time()
    weights = load_weights(backend, graph)
    print(f"{backend.fingerprint}; weights loaded in {time.time() - start:.1f} s")
    return Executor(backend, graph, weights, kv=DEFAULT_KV, context=262144, slots=slots)


def parse_step(text: str) -> tuple[Shape, int]:
    size, depth = text.split("@")
    sessions, tokens = size.split("x")
    return Shape(int(sessions), int(tokens)), int(depth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--step", nargs="+", type=parse_step, help="SESSIONSxTOKENS@DEPTH")
    parser.add_argument("--candidates", action="store_true", help="time all, not the chosen one")
    parser.add_argument("--profile", action="store_true", help="time kernels within whole steps")
    parser.add_argument(
        "--drafts", type=int, help="also time verifying so many, at each 1-token step"
    )
    args = parser.parse_args()
    steps = args.step or [parse_step("1x1@4096")]
    executor = load(args.model, args.device, max(shape.sessions for shape, _ in steps))
    Tuner(executor)  # applies saved results
    for shape in {*executor.shapes.plain, *(shape for shape, _ in steps)}:
        executor.compile(shape)
    print(f"KL against single steps, by chunk size: {chunking_divergence(executor)}")
    for shape, depth in steps:
        seconds = whole_step(executor, shape, depth, shape.tokens)
        print(f"{shape} at {depth}: {seconds * 1e3:.3f} ms, {shape.rows / seconds:.0f} tok/s")
        if args.profile:
            by_kernel(executor, shape, depth)
        else:
            by_op(executor, shape, depth, args.candidates)
        verifying = args.drafts and executor.shapes.verifying(shape.sessions, args.drafts + 1)
        if verifying and shape.tokens == 1:
            ratio = whole_step(executor, verifying, depth, args.drafts + 1) / seconds
            print(f"verifying {args.drafts} drafts takes {ratio:.2f} plain steps; with full rows:")
            by_op(executor, verifying, depth, args.candidates)
    executor.backend.close()


if __name__ == "__main__":
    main()
