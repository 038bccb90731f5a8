"""Moves the limits, interferes with sessions and models, and checks that the cap holds."""

import asyncio
import time
from collections import Counter
from pathlib import Path

from soaking.agents import AGENTS, CONTEXT, Agents
from soaking.asks import CHAT, Ask
from soaking.levels import GROWTH, MIB
from soaking.server import Server

SETTLE_SECONDS = 3  # for a lowered cap to take effect
UNBOOKED = {"serving": 32, "loading": 128}  # MiB of a GPU that mag measures only once it is idle


class Operator:
    def __init__(self, server: Server, agents: Agents) -> None:
        self.server, self.agents = server, agents
        self.peaks: Counter[str] = Counter()
        self.fixed: list[int] = []  # each model's weights and scratch
        self.room = self.overhead = 0  # the first for sessions
        self.unbooked = 0  # what the driver counts and mag cannot see
        self.cap, self.capped_at = 0, 0.0
        self.over_cap_seconds = 0.0  # the longest after a cap was set

    async def warm_up(self, second: Path, memory: int | None) -> None:
        """Compile everything, and derive the caps from what the server then holds."""
        server, agents = self.server, self.agents
        await server.wait(lambda s: s["models"] and s["models"][0]["state"] == "ready")
        await server.command("load", model=str(second), default=False)
        status = await server.wait(lambda s: [m["state"] for m in s["models"]] == ["ready"] * 2)
        agents.models, sessions = [model["id"] for model in status["models"]], []
        server.on_gpu = status["device"] != "cpu"
        for model in agents.models:
            await server.unload()
            long = [{"role": "user", "content": "x" * (CONTEXT - 128)}]
            await agents.send(server.http, Ask(0, model, CHAT, long, 8))
            held = (await server.status())["memory"]
            self.fixed.append(held["weights"] + held["scratch"])
            sessions.append(held["evictable"])
        agents.strays = 0.5
        await asyncio.gather(*(agents.send(server.http, agents.next_ask(n)) for n in range(AGENTS)))
        await asyncio.sleep(1.5)  # the overhead is measured once a second, when idle
        held, driver = (await server.status())["memory"], server.driver()
        self.overhead, self.unbooked = held["overhead"], max(0, driver - held["held"])
        self.room = 4 * max(sessions) + server.on_gpu * GROWTH["held_mib"] * MIB
        self.room = memory - self.overhead - sum(self.fixed) if memory else self.room
        if self.room < max(sessions):
            raise RuntimeError(f"--memory lacks {max(sessions) - self.room} bytes for one session")

    async def limit_memory(self, *, both: bool) -> None:
        server, agents = self.server, self.agents
        cap = self.overhead + (sum if both else max)(self.fixed) + self.room
        if not both:  # or the cap would be refused
            await server.command("unload", model=agents.models[1])
        agents.strays = 0.5 if both else 0.01
        if await server.command("limit", memory=cap):
            self.cap, self.capped_at = cap, time.monotonic()

    async def operate(self, seconds: float, until: float) -> None:
        """Each phase of so many seconds has its own cap, compute share and favoured model."""
        server, agents = self.server, self.agents
        draw, phase_end = agents.random, 0.0
        while (now := time.monotonic()) < until:
            if now > phase_end:
                phase_end, phase = now + seconds, server.count["phases"]
                server.count["phases"] += 1
                agents.models = agents.models[::-1] if phase % 2 else agents.models
                await server.command("limit", compute=draw.choice([100, 100, 100, 75, 40]))
                await self.limit_memory(both=phase % 2 == 0)
            elif not agents.strays > 0.1 and self.capped_at < phase_end - seconds:
                await self.limit_memory(both=False)
            running = [s for s in (await server.status())["sessions"] if s["state"] != "resting"]
            session, chance = draw.choice(running or [None]), draw.random()
            if session and chance < 0.3:
                agents.cancels[session["agent"]] += 1
                await server.command("cancel", session=session["id"])
            elif session and chance < 0.5:
                await server.command("pause", session=session["id"])
                await asyncio.sleep(0.3)
                await server.command("resume", session=session["id"])
            elif chance > 0.98:
                await server.command("unload", model=draw.choice(agents.models))
            elif chance > 0.97:
                await server.command("release")
            await asyncio.sleep(0.5)

    async def watch(self, until: float) -> None:
        server = self.server
        states: dict[str, str] = {}
        while time.monotonic() < until:
            cap, since = self.cap, time.monotonic() - self.capped_at
            status, driver = await server.status(), server.driver()
            memory = status["memory"]
            server.check(status["health"] == "ok" and not status["error"], f"{status['error']}")
            self.overhead = max(self.overhead, memory["overhead"])
            for model in status["models"]:
                before, states[model["id"]] = states.get(model["id"]), model["state"]
                server.count["loads_seen"] += model["state"] == "ready" != (before or "ready")
                server.count["swaps_seen"] += model["state"] == "waiting" != before
            if cap == self.cap == status["limits"]["memory"] and memory["held"] > cap:
                self.over_cap_seconds = max(self.over_cap_seconds, since)
            if since > SETTLE_SECONDS and cap == self.cap == status["limits"]["memory"]:
                server.check(memory["held"] <= cap, f"the cap was passed: {memory}, {states}")
                when = "loading" if {"loading", "compiling"} & {*states.values()} else "serving"
                over = driver - self.unbooked - cap
                within = over <= UNBOOKED[when] * MIB
                server.check(within, f"the driver passed the cap while {when}")
                self.peaks |= Counter({f"driver_over_cap_{when}": over})
                server.count.update(looks=1, looks_at_cap=int(cap - memory["held"] < self.room / 4))
            server.count["looks_paused"] += any(s["paused_for_memory"] for s in status["sessions"])
            sizes = {name: memory[name] for name in ("held", "ram", "disk")}
            self.peaks |= Counter(sizes, rss=server.process.memory_info().rss, driver=driver)
            await asyncio.sleep(0.25)
