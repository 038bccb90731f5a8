"""What the process holds between rounds, and whether that grows."""

import asyncio
import contextlib
import os
import re
import time
from collections import Counter
from pathlib import Path

from soaking.asks import Json
from soaking.server import PATIENCE, Server

MIB = 1 << 20
# Level means within these, or 5%: pools and memos grow to their bounds, and code loads when used.
GROWTH = dict.fromkeys(("rss_mib", "rss_own_mib", "driver_mib", "held_mib"), 32)
GROWTH |= {"threads": 8, "descriptors": 4}


async def rest(server: Server) -> Json:
    """Bring the server to the same state as after every round, and measure it."""
    await server.command("limit", compute=100)
    await server.wait(at_rest)
    memory = (await server.unload())["memory"]
    await asyncio.sleep(0.5)
    helpers, began = len(server.process.children()), time.monotonic()
    while server.process.children() and time.monotonic() < began + PATIENCE / 5:
        await asyncio.sleep(0.1)  # a compiler's process ends with the kernel that it has begun
    server.check(not server.process.children(), "helper processes were kept")
    await asyncio.sleep(1 if helpers else 0)
    server.check(memory["held"] == memory["overhead"] and not memory["ram"], "memory was kept")
    host = server.process.memory_info()
    # Pages of files go when the host is short of memory, which could hide a leak.
    sizes = {"rss": host.rss, "rss_own": host.rss - getattr(host, "shared", 0)}
    sizes["driver"] = server.driver()
    kernels = Path(os.environ.get("TRITON_CACHE_DIR") or server.home / "cache" / "triton")
    return in_mib(sizes | {"held": memory["held"]}) | {
        "threads": server.process.num_threads(),
        "descriptors": server.process.num_fds(),
        "descriptor_kinds": descriptor_kinds(server.process.pid),
        "helpers_awaited": helpers,
        "kernels_compiled": len(list(kernels.glob("**/mag-v3/" + "?" * 64))),
    }


def at_rest(status: Json) -> bool:
    return all(each["state"] == "resting" for each in status["sessions"])


def growth(server: Server, rounds: list[Json]) -> Json:
    """From the first round, or, for the resident set, from the last that compiled a kernel."""
    last = rounds[-1]
    warm = next(r for r in rounds if r["kernels_compiled"] == last["kernels_compiled"])
    grown = {"rss_from_round": min(rounds.index(warm), len(rounds) - 2)}
    for name, allowed in GROWTH.items():
        first = rounds[grown["rss_from_round"] if name.startswith("rss") else 0][name]
        grown[name] = round(last[name] - first, 1)
        server.check(grown[name] <= max(allowed, 0.05 * first), f"{name} has grown")
    kinds = last["descriptor_kinds"] - rounds[0]["descriptor_kinds"]
    kernels = last["kernels_compiled"] - rounds[0]["kernels_compiled"]
    return grown | {"descriptor_kinds": kinds, "kernels_compiled": kernels}


def compiling(rounds: list[Json]) -> bool:
    return rounds[-1]["kernels_compiled"] != rounds[-2]["kernels_compiled"]


def descriptor_kinds(pid: int) -> Counter[str]:
    """Such as `socket`, `pipe` and `/dev/nvidia`. Empty except on Linux."""
    kinds: Counter[str] = Counter()
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            kinds[re.sub(r":\[\d+\]|\d+$", "", str(link.readlink()))] += 1
    return kinds


def in_mib(sizes: Json) -> Json:
    return {f"{name}_mib": round(size / MIB, 1) for name, size in sizes.items()}
