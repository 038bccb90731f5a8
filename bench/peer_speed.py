#!/usr/bin/env python3
"""Measure llama.cpp's prefill and decode speed on a GGUF file; print one JSON line a depth.

    peer_speed.py MODEL.gguf --depth 512 4096 [--sessions 4] [--kv f16] [--chunk 512]

Needs llama-cpp-python (written against 0.3.38), which compiles for the machine it is installed
on, and nothing of mag's. Flash attention is on. Each session reads `depth` seeded random tokens,
then all decode together, as in `mag bench --workload speed`. Decode speed is that of the median
step. Sampling and HTTP are not timed, which favours llama.cpp.
"""

import argparse
import ctypes
import json
import os
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

KV_TYPES = {"f16": (1, 1), "k8v8": (8, 8), "k8v4": (8, 2)}  # ggml's type ids of keys and values


class Override(ctypes.Structure):
    """Puts the tensors whose names match in another kind of buffer."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Peer:
    """A model loaded in llama.cpp."""

    def __init__(self, args: argparse.Namespace) -> None:
        try:
            import llama_cpp as ll
        except ImportError:
            raise SystemExit("llama.cpp is missing: pip install llama-cpp-python==0.3.38") from None
        self.ll, self.args = ll, args
        ll.llama_backend_init()
        params = ll.llama_model_default_params()
        params.n_gpu_layers = 999
        if args.cpu_experts:
            cpu = ll.llama_cpp._lib.ggml_backend_cpu_buffer_type
            cpu.restype = ctypes.c_void_p
            self._overrides = (Override * 2)(Override(rb"_exps\.", cpu()))  # a null one ends them
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        self.model = ll.llama_model_load_from_file(os.fsencode(args.model), params)
        if not self.model:
            raise SystemExit(f"llama.cpp could not load {args.model}")

    def measure(self, depth: int) -> dict[str, Any]:
        ll, args = self.ll, self.args
        context = self._context(depth)
        batch = ll.llama_batch_init(max(args.chunk, args.sessions), 0, 1)
        vocabulary = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self.model))
        tokens = random.Random(0)

        def step(rows: Sequence[tuple[int, int]]) -> float:
            """Run (session, position) rows, and return the seconds that took."""
            batch.n_tokens = len(rows)
            for i, (session, position) in enumerate(rows):
                batch.token[i], batch.pos[i] = tokens.randrange(vocabulary), position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, session
                batch.logits[i] = position >= depth - 1
            start = time.perf_counter()
            if status := ll.llama_decode(context, batch):
                raise SystemExit(f"llama.cpp failed to decode, with status {status}")
            ll.llama_synchronize(context)
            return time.perf_counter() - start

        step([(0, position) for position in range(min(depth, args.chunk))])  # warm-up
        ll.llama_memory_clear(ll.llama_get_memory(context), True)
        sessions = range(args.sessions)
        prefill = sum(
            step([(session, position) for position in range(at, min(depth, at + args.chunk))])
            for session in sessions
            for at in range(0, depth, args.chunk)
        )
        decode = statistics.median(
            step([(session, depth + i) for session in sessions]) for i in range(args.tokens)
        )
        ll.llama_batch_free(batch)
        ll.llama_free(context)
        return {
            "depth": depth,
            "sessions": args.sessions,
            "prefill_tok_s": round(depth * args.sessions / prefill, 1),
            "decode_tok_s": round(args.sessions / decode, 1),
            "kv": args.kv,
            "chunk": args.chunk,
            "threads": args.threads,
            "peer": f"llama-cpp-python {ll.__version__}",
        }

    def _context(self, depth: int) -> Any:
        args, params = self.args, self.ll.llama_context_default_params()
        params.n_ctx = (depth + args.tokens + 256) * args.sessions
        params.n_batch = params.n_ubatch = max(args.chunk, args.sessions)
        params.n_seq_max = args.sessions
        params.n_threads = params.n_threads_batch = args.threads
        params.flash_attn_type = 1
        params.type_k, params.type_v = KV_TYPES[args.kv]
        params.moe_cache_size = int(args.expert_cache * 2**30)
        context = self.ll.llama_init_from_model(self.model, params)
        if not context:
            raise SystemExit(f"llama.cpp could not make a context of {params.n_ctx} tokens")
        return context


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--depth", type=count, nargs="+", default=[512])
    parser.add_argument("--tokens", type=count, default=64, help="tokens to decode")
    parser.add_argument("--sessions", type=count, default=1)
    parser.add_argument("--kv", choices=KV_TYPES, default="f16")
    parser.add_argument("--chunk", type=count, default=512, help="prefill tokens a step")
    parser.add_argument("--threads", type=count, default=cores)
    parser.add_argument("--cpu-experts", action="store_true", help="keep routed experts in RAM")
    parser.add_argument("--expert-cache", type=float, default=0, help="GiB of GPU memory for them")
    args = parser.parse_args()
    if not args.model.is_file():
        parser.error(f"{args.model} is not a file")
    peer = Peer(args)
    for depth in args.depth:
        print(json.dumps(peer.measure(depth)), flush=True)


if __name__ == "__main__":
    main()
