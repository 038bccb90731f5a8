#!/usr/bin/env python3
"""Soak a real `mag serve` with agents, and print one JSON summary. Exits with 1 on a failure.

    python bench/soak.py --device cpu
    python bench/soak.py --device cpu --replicas 2 --seconds 300
    python bench/soak.py --device cpu,cpu --seconds 300

Options other than `--seconds` go to `mag serve`, whose settings are otherwise the defaults.

On a GPU, from the repository's root. The folder keeps the compiled kernels for the next run:

    export PYTHONPATH=$PWD:$PYTHONPATH TRITON_CACHE_DIR=/tmp/soak-kernels
    python bench/soak.py --device cuda:0 --seconds 180

It writes small models: a hybrid MoE with an MTP head and a vision encoder, one with attention
alone, LoRA adapters for both, and an embedding model. The clock starts once all have answered
and, on a GPU, have been tuned.

32 agents of four people grow and fork conversations over every API, send images, and drop
connections. Other clients embed texts. An operator cancels and pauses sessions, loads and unloads
models, and moves the limits: the memory cap holds both chat models, one, or too little for the
hybrid's experts. In lulls only two agents work, and the MTP head drafts. Between rounds all is
unloaded, and the process is measured. It checks that:

- Every request that was not dropped gets a whole reply or a refusal, and the totals agree.
- No reply is another's. A bias leaves each agent two letters of its own, or a schema one string.
  A sample of replies is asked for again at the end, one at a time and with an empty cache.
  Each text gets the vector that it got alone.
- No person gets another's cached prefix or stored response, or sees another's session.
- The cap held and was reached, and memory, threads and descriptors are level from round to round.
- Each of the features was in use.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from soaking import embedders, levels, models
from soaking.agents import AGENTS, Agents
from soaking.asks import ROUTES, Json
from soaking.operator import Operator
from soaking.server import Server
from soaking.snoop import snoop

SPARE_ROUNDS = 3  # while drafting still compiles kernels, which stay loaded
FEATURES = [*ROUTES, *embedders.ROUTES, "with_adapter", "with_image", "snoops"]
FEATURES += ["looks_offloaded", "looks_mtp", "lulls_with_mtp"]


async def soak(operator: Operator, seconds: float, summary: Json) -> None:
    server, agents, embedding = operator.server, operator.agents, operator.embedders
    await operator.warm_up()
    rounds = summary["rounds"] = []
    count = max(3, round(seconds / 120))
    while len(rounds) < count or (levels.compiling(rounds) and len(rounds) < count + SPARE_ROUNDS):
        until = time.monotonic() + seconds / count
        await asyncio.gather(
            operator.operate(min(20, seconds / count / 2), until),
            operator.watch(until),
            embedding.keep_embedding(until),
            snoop(agents, until),
            *(agents.converse(number, until) for number in range(AGENTS)),
        )
        rounds.append(await levels.rest(server))
        so_far = {"sent": server.count["sent"], **rounds[-1], "failures": server.failures}
        print(json.dumps(so_far), file=sys.stderr, flush=True)
    summary["growth"] = levels.growth(server, rounds)
    server.check(server.count["looks_at_cap"], "the cap was never reached")
    summary["alone"] = await agents.ask_again()
    vectors = {"largest_error": embedding.largest_error, "nearest_two": embedding.nearest_two()}
    summary["vectors"] = {name: round(value, 4) for name, value in vectors.items()}
    status = await server.status()
    for feature in FEATURES:
        server.check(server.count[feature], f"the soak never had {feature}")
    server.check(status["totals"]["accepted_tokens"], "no draft was accepted")
    summary |= {"totals": status["totals"], "device": status["device"]}
    agents.check_totals(status["totals"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=1200)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="mag-soak-") as folder:
        home, summary = Path(folder), {"seconds": args.seconds, "agents": AGENTS}
        # The experts must outweigh the room for sessions, which is larger on a GPU, and the
        # embedding model. Else, with that unloaded, the hybrid just fits, with a short context.
        expert_bytes = models.write_all(home, 96 if args.device.startswith("cpu") else 512)
        server = Server(home, ["--device", args.device, *options])
        operator = Operator(server, Agents(server), expert_bytes)
        try:
            asyncio.run(soak(operator, args.seconds, summary))
        except Exception as error:
            server.check(False, f"the soak broke off: {error!r}")
        finally:
            log = server.stop()
    if server.failures:
        lines = [line for line in log.splitlines() if " tokens in (" not in line]
        print(*lines[-80:], sep="\n", file=sys.stderr)
    sizes = {"room": operator.room, "overhead": operator.overhead, "unbooked": operator.unbooked}
    summary |= {"counts": server.count, "peaks": levels.in_mib(operator.peaks)}
    summary |= levels.in_mib(sizes) | {"over_cap": operator.over_cap}
    summary["models"] = levels.in_mib(operator.fixed)
    print(json.dumps(summary | {"failures": server.failures}))
    sys.exit(bool(server.failures))


if __name__ == "__main__":
    main()
