"""Decode speed as a share of the bandwidth limit, and `mag models`' estimates against the engine.

    python bench/estimates.py MODEL [--depth 32768] [--device auto]

The limit counts the file's own bytes of the weights that one token reads, the keys and values that
it attends to, and the recurrent state that it reads and writes. It prints one line of JSON.
"""

import argparse
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from mag import library
from mag.bench import speed
from mag.engine import Engine, EngineOptions, ModelSpec
from mag.formats.tensor import Tensor
from mag.hardware import bandwidth, number_gpus_by_bus
from mag.kernels.ir import ops
from mag.library.device import find_device
from mag.library.summary import ModelSummary
from mag.models import trace

KV = EngineOptions().kv


def gpu_bandwidth(device: str) -> float:
    data = torch.ones(1 << 30, device="cuda" if device == "auto" else device)

    def seconds() -> float:
        torch.cuda.synchronize(data.device)
        start = time.perf_counter()
        [data.sum() for _ in range(10)][-1].item()
        return (time.perf_counter() - start) / 10

    return data.nbytes / min(seconds() for _ in range(3))


def weight_bytes_read(model: ModelSpec) -> float:
    """Of a GGUF file. Safetensors are rounded as they load, so their bytes are not what is read."""
    experts = next((op for op in model.graph.ops if isinstance(op, ops.Experts)), None)
    used = {weight.name.partition("[")[0] for weight in model.graph.weights}

    def share(name: str, tensor: Tensor) -> float:
        tied = name == "token_embd.weight" and "output.weight" not in used
        if name.endswith("token_embd.weight") and not tied:
            return 1 / tensor.shape[0]
        return experts.ids.width / experts.count if experts and len(tensor.shape) == 3 else 1

    return sum(
        share(name, t) * math.prod(t.shape[:-1]) * t.encoding.row_bytes(t.shape[-1])
        for name, t in model.checkpoint.tensors.items()
        if name in used
    )


def measure(engine: Engine, depth: int) -> tuple[speed.Result, int]:
    """With the most that mag held meanwhile."""
    held = 0
    with engine, ThreadPoolExecutor(1) as thread:
        engine.load()
        running = thread.submit(speed.run, engine, engine.model().id, [depth])
        while wait([running], timeout=0.02).not_done:
            held = max(held, engine.snapshot.memory.held)
        return running.result()[0], held


def report(name: str, depth: int, device_name: str) -> dict[str, object]:
    device = find_device(device_name, None)
    engine = Engine(EngineOptions(device_name, draft="off", tune=False, disk=0))
    model = engine.add_model(library.resolve(name))
    cost = ModelSummary.of(trace(model.checkpoint), 1, KV).cost_on(device)
    result, held = measure(engine, depth)
    rate, memory = cost.decode_rate(device, depth), cost.memory_bytes(device, depth)
    figures: dict[str, object] = {
        "model": model.id,
        "device": device.name,
        "depth": depth,
        "prefill_tok_s": round(result.prefill_tok_s),
        "decode_tok_s": round(result.decode_tok_s, 1),
        "estimated_tok_s": rate and round(rate, 1),
        "speed_error": rate and round(rate / result.decode_tok_s - 1, 3),
        "memory_mib": held >> 20,
        "estimated_mib": memory >> 20,
        "memory_error": round(memory / held - 1, 3),
    }
    if model.checkpoint.format != "gguf":
        return figures
    state = sum(
        op.state_size
        for op in model.graph.ops
        if isinstance(op, ops.GatedDeltaRule | ops.SelectiveScan)
    )
    moved = weight_bytes_read(model) + cost.total.attention(depth).bytes + 8 * state
    reading = gpu_bandwidth(device_name) if device.kind == "gpu" else bandwidth.of_ram()
    return figures | {
        "bytes_a_token": round(moved),
        "bandwidth_gb_s": round(reading / 1e9, 1),
        "share_of_limit": round(result.decode_tok_s * moved / reading, 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=32768)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    number_gpus_by_bus()
    print(json.dumps(report(args.model, args.depth, args.device)))
