"""A model that is larger than `--memory`: hit rate and speed against the size of its expert cache.

python bench/expert_cache.py MODEL --memory 600MiB [--slots 0 8 16] [--depth 64] [--random]

It reads `--depth` tokens of prose and then decodes through more of it, so a model with real weights
routes as it does in use. `--random` feeds random tokens instead, for one with random weights.
Without `--slots` it compares no cache with the largest that fits. On a GPU, each size runs as
served, then with no lookahead, and then without the CPU's share of the misses too.

`--scale N` is for a file that has only the first Nth of a model's layers. It gets the cache that
the whole model would have, and its times are multiplied by N. A decode step then counts the head's
bytes once, but its sampling and any lookup on the host N times.
"""

import argparse
import json
import logging
import time
from contextlib import closing
from dataclasses import replace
from itertools import product

import numpy as np
import psutil

from mag import library
from mag.bench import text
from mag.engine import Engine, EngineOptions
from mag.engine.cache.units import pages_for
from mag.engine.lifecycle.loader import ModelLoader
from mag.kernels.ir.control import Sampling
from mag.kernels.ir.graph import Shape
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.planning.placement import DeviceLayout, solve
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row
from mag.settings import parse_size

WARMING = 32  # tokens decoded before the counting starts


def feed(executor: Executor, tokens: list[int], chunk: int) -> float:
    """Tokens a second."""
    start = time.perf_counter()
    for at in range(0, len(tokens), chunk):
        executor.forward([Row(0, tokens[at : at + chunk])])
        sampled = executor.sample()
    sampled.result()
    return len(tokens) / (time.perf_counter() - start)


def counts(cache: ExpertCache) -> np.ndarray:
    return np.array([*cache.counts(), cache.fetched_ahead(), *cache.cpu_counts()])


def cached_share(layout: DeviceLayout, scale: int) -> float:
    """Of the experts of a model with so many times the layers, given any amount of RAM."""
    *gpus, host = layout.devices
    cost = replace(layout.cost, layers=layout.cost.layers * scale)
    whole = solve(cost, gpus, replace(host, memory_bytes=1 << 50), layout.context)
    if not (whole and whole.streams):
        raise SystemExit("the whole model would not take its experts from RAM")
    return whole.caches[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--memory", type=parse_size, required=True)
    parser.add_argument("--slots", type=int, nargs="+", help="experts cached in each layer")
    parser.add_argument("--depth", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--largest", action="store_true", help="leave out the run with no cache")
    parser.add_argument("--scale", type=int, default=1)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mag.kernels.backends").setLevel(logging.INFO)
    options = EngineOptions(memory=args.memory, draft="off", disk=0)
    model = Engine(options).add_model(library.resolve(args.model))
    length = args.depth + WARMING + args.tokens
    tokens = model.tokenizer.encode(text.prose(8 * length, 0), special=False)[:length]
    if args.random:
        tokens = np.random.default_rng(0).integers(model.vocabulary, size=length).tolist()

    with closing(ModelLoader(options, lambda: None)) as device:
        loaded = device.load(model, [], lambda *_: False)
        executor, layout = loaded.executor, loaded.layout
        expert_cache = next(iter(executor.split.expert_caches.values()), None)
        if not (layout and expert_cache):
            raise SystemExit("its experts need no cache: set a lower --memory")
        print(*layout.lines(), f"{1 / layout.decode_seconds:.1f} tok/s expected", sep="; ")
        pages = range(pages_for(length))
        device.budget.make_room(loaded.cache.bytes_for(len(pages), 1))
        executor.pages.hold(pages)
        executor.states.hold([0])
        largest, speedup = expert_cache.slots, expert_cache.cpu_speedup
        if args.scale > 1:
            largest = int(cached_share(layout, args.scale) * expert_cache.most_slots)
        head = model.graph.landmarks.head.nbytes / layout.devices[0].bandwidth  # seconds
        sizes = args.slots or ([largest] if args.largest else [0, largest])
        ahead, shared = expert_cache.takes_worker, bool(speedup)
        ways = dict.fromkeys([(ahead, shared), (False, shared), (False, False)])
        for slots, (ahead, shared) in product(sizes, ways):
            expert_cache.cpu_speedup = speedup * shared
            expert_cache.look_ahead(model.graph.ops, ahead * (1 - slots / expert_cache.most_slots))
            executor.forget(Shape(1, 1))
            expert_cache.keep(slots)
            executor.tables.open(0, 0, Sampling())
            executor.tables.map_pages(0, 0, pages)
            prefill = feed(executor, tokens[: args.depth], executor.shapes.token_buckets[-1])
            feed(executor, tokens[args.depth : -args.tokens], 1)
            before = counts(expert_cache)
            decode = feed(executor, tokens[-args.tokens :], 1)
            hits, misses, early, computed, late = (counts(expert_cache) - before).tolist()
            of_driver = getattr(device.backend, "process_bytes", None)
            held = of_driver() if of_driver else psutil.Process().memory_info().rss
            row = {
                "slots": f"{slots} of {expert_cache.most_slots}",
                "hit_rate": round(hits / (hits + misses), 3),
                "lookahead": ahead,
                "fetched_ahead": round(early / (hits + misses), 3),
                "cpu_share": shared,
                "on_cpu": round(computed / (hits + misses), 3),
                "late": late,
                "prefill_tok_s": round(prefill / args.scale, 1),
                "decode_tok_s": round(1 / (args.scale / decode - (args.scale - 1) * head), 1),
                "process_mib": held >> 20,
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
