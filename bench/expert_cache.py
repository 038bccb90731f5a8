"""A model that is larger than `--memory`: hit rate and speed against the size of its expert cache.

python bench/expert_cache.py MODEL --memory 600MiB [--slots 0 8 16] [--depth 64] [--random]

It reads `--depth` tokens of prose and then decodes through more of it, so a model with real weights
routes as it does in use. `--random` feeds random tokens instead, for one with random weights.
Without `--slots` it compares no cache with the largest that fits.
"""

import argparse
import json
import time
from contextlib import closing

import numpy as np
import psutil

from mag import library
from mag.bench import text
from mag.engine import Engine, EngineOptions
from mag.engine.cache.units import pages_for
from mag.engine.lifecycle.loader import ModelLoader
from mag.kernels.ir.control import Sampling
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--memory", type=parse_size, required=True)
    parser.add_argument("--slots", type=int, nargs="+", help="experts cached in each layer")
    parser.add_argument("--depth", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--random", action="store_true")
    args = parser.parse_args()
    options = EngineOptions(memory=args.memory, draft="off", disk=0)
    model = Engine(options).add_model(library.resolve(args.model))
    length = args.depth + WARMING + args.tokens
    tokens = model.tokenizer.encode(text.prose(8 * length, 0), special=False)[:length]
    if args.random:
        tokens = np.random.default_rng(0).integers(model.vocabulary, size=length).tolist()

    with closing(ModelLoader(options, lambda: None)) as device:
        loaded = device.load(model, [], lambda *_: False)
        executor, layout = loaded.executor, loaded.placement.layout
        expert_cache = next(iter(executor.split.expert_caches.values()), None)
        if not (layout and expert_cache):
            raise SystemExit("its experts need no cache: set a lower --memory")
        print(*layout.lines(), f"{1 / layout.decode_seconds:.1f} tok/s expected", sep="; ")
        pages = range(pages_for(length))
        device.budget.make_room(loaded.cache.bytes_for(len(pages), 1))
        executor.pages.hold(pages)
        executor.states.hold([0])
        for slots in args.slots or [0, expert_cache.slots]:
            expert_cache.keep(slots)
            executor.tables.open(0, 0, Sampling())
            executor.tables.map_pages(0, 0, pages)
            prefill = feed(executor, tokens[: args.depth], executor.shapes.token_buckets[-1])
            feed(executor, tokens[args.depth : -args.tokens], 1)
            before = expert_cache.counts()
            decode = feed(executor, tokens[-args.tokens :], 1)
            hits, misses = np.subtract(expert_cache.counts(), before).tolist()
            of_driver = getattr(device.backend, "process_bytes", None)
            held = of_driver() if of_driver else psutil.Process().memory_info().rss
            row = {
                "slots": f"{slots} of {expert_cache.most_slots}",
                "hit_rate": round(hits / (hits + misses), 3),
                "prefill_tok_s": round(prefill, 1),
                "decode_tok_s": round(decode, 1),
                "process_mib": held >> 20,
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
