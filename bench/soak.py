#!/usr/bin/env python3
"""Soak a real `mag serve` with agents, and print one JSON summary. Exits with 1 on a failure.

    python bench/soak.py --device cpu
    python bench/soak.py FIRST.gguf SECOND.gguf --memory 2GiB

On a GPU, from the repository's root. The folder keeps the compiled kernels for the next run:

    export PYTHONPATH=$PWD:$PYTHONPATH TRITON_CACHE_DIR=/tmp/soak-kernels
    python bench/soak.py --device cuda:0 --seconds 60

Without paths it writes a small hybrid model and a small one with attention alone. Others must have
a token for each letter, with the byte as its id, as those of reference_model.py do.
The clock starts once both models have compiled and answered.

32 agents grow and fork conversations over the three APIs, and drop connections. An operator cancels
and pauses sessions, unloads models, and moves the limits: the memory cap holds both models or one,
and a few sessions. Between rounds all is unloaded, and the process is measured. It checks that:

- Every request that was not dropped gets a whole reply or a refusal, and the totals agree.
- No reply is another's. A bias leaves each agent two letters of its own, or a schema one string.
  A sample of replies is asked for again at the end, one at a time and with an empty cache.
- The cap held and was reached, and memory, threads and descriptors are level from round to round.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import reference_model as reference
from soaking import levels
from soaking.agents import AGENTS, CONTEXT, Agents
from soaking.asks import Json
from soaking.operator import Operator
from soaking.server import Server

from mag.settings import parse_size

SPARE_ROUNDS = 3  # while drafting still compiles kernels, which stay loaded


async def soak(
    operator: Operator, second: Path, seconds: float, memory: int | None, summary: Json
) -> None:
    server, agents = operator.server, operator.agents
    await operator.warm_up(second, memory)
    rounds = summary["rounds"] = []
    count = max(3, round(seconds / 120))
    while len(rounds) < count or (levels.compiling(rounds) and len(rounds) < count + SPARE_ROUNDS):
        until = time.monotonic() + seconds / count
        await asyncio.gather(
            operator.operate(min(20, seconds / count / 2), until),
            operator.watch(until),
            *(agents.converse(number, until) for number in range(AGENTS)),
        )
        rounds.append(await levels.rest(server))
        so_far = {"sent": server.count["sent"], **rounds[-1], "failures": server.failures}
        print(json.dumps(so_far), file=sys.stderr, flush=True)
    summary["growth"] = levels.growth(server, rounds)
    server.check(server.count["looks_at_cap"], "the cap was never reached")
    summary["alone"] = await agents.ask_again()
    status = await server.status()
    summary |= {"totals": status["totals"], "device": status["device"]}
    agents.check_totals(status["totals"])


def small_models(folder: Path) -> list[Path]:
    def layer(_: int) -> Iterator[reference.Spec]:
        yield from (reference.norm(f"{x}_norm", 512) for x in ("attn", "ffn"))
        yield from (reference.matrix(f"attn_{x}", 256, 512, gain=1.5) for x in "kv")
        for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            yield reference.matrix(name, 512, 512)

    hybrid = reference.qwen(small=True, moe=False)
    settings = reference.common(3, 512, 4, 2, 128) | {"feed_forward_length": 512}
    tensors = hybrid.tensors[:3] + reference.blocks(3, layer)
    reference.write(folder / "hybrid.gguf", hybrid)
    reference.write(folder / "plain.gguf", reference.Recipe("llama", 2048, settings, tensors))
    return [folder / "hybrid.gguf", folder / "plain.gguf"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("models", type=Path, nargs="*", help="two, or none")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--memory", type=parse_size, help="the cap that holds both models")
    parser.add_argument("--seconds", type=float, default=1200)
    args = parser.parse_args()
    if len(args.models) not in (0, 2):
        parser.error("name two models, or none")
    with tempfile.TemporaryDirectory(prefix="mag-soak-") as folder:
        home, summary = Path(folder), {"seconds": args.seconds, "agents": AGENTS}
        first, second = [path.resolve() for path in args.models] or small_models(home)
        options = f"--device {args.device} --draft {args.draft} --context {CONTEXT}"
        options += " --no-tune --disk 256MiB" + " --ram 64MiB" * (args.device != "cpu")
        server = Server(home, first, options)
        operator = Operator(server, Agents(server))
        try:
            asyncio.run(soak(operator, second, args.seconds, args.memory, summary))
        except Exception as error:
            server.check(False, f"the soak broke off: {error!r}")
        finally:
            log = server.stop()
    if server.failures:
        lines = [line for line in log.splitlines() if " tokens in (" not in line]
        print(*lines[-80:], sep="\n", file=sys.stderr)
    sizes = {"room": operator.room, "overhead": operator.overhead, "unbooked": operator.unbooked}
    summary |= {"counts": server.count, "peaks": levels.in_mib(operator.peaks)}
    summary |= levels.in_mib(sizes) | {"over_cap_seconds": round(operator.over_cap_seconds, 1)}
    summary["models_mib"] = [round(size / levels.MIB, 1) for size in operator.fixed]
    print(json.dumps(summary | {"failures": server.failures}))
    sys.exit(bool(server.failures))


if __name__ == "__main__":
    main()
