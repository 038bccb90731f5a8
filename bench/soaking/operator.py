"""Moves the limits, interferes with sessions and models, and checks that the cap holds."""

import asyncio
import time
from collections import Counter
from functools import partial

from soaking.agents import AGENTS, Agents
from soaking.asks import CHAT, OLLAMA_GENERATE, Ask, Json
from soaking.embedders import Embedders
from soaking.levels import GROWTH, MIB, at_rest
from soaking.models import CONTEXT, EMBEDDER, HYBRID, PLAIN, offloading_bytes
from soaking.server import Server

SETTLE_SECONDS = 3  # for a lowered cap to take effect
UNBOOKED = {"serving": 32, "loading": 128}  # MiB of a GPU that mag measures only once it is idle
# The model in favour, and what the cap holds beside the embedding model and a few sessions.
PHASES = [(HYBRID, "both"), (PLAIN, "either"), (HYBRID, "part"), (HYBRID, "all")]
PHASES += [(HYBRID, "lull"), (PLAIN, "both"), (HYBRID, "either")]
IDLE_ROOM = 1024 * MIB  # that must be free for mag to build steps in idle time
IN_A_LULL = 2  # agents at work. With all of them, an MTP head never pays


class Operator:
    def __init__(self, server: Server, agents: Agents, expert_bytes: int) -> None:
        self.server, self.agents, self.embedders = server, agents, Embedders(agents)
        self.peaks: Counter[str] = Counter()
        self.fixed: dict[str, int] = {}  # each model's weights and scratch, on its fullest device
        self.expert_bytes = expert_bytes
        self.room = self.overhead = 0  # the first for sessions
        self.unbooked = 0  # what the driver counts and mag cannot see
        self.cap, self.capped_at, self.begun = 0, 0.0, True
        self.capped_cpu = 0.0  # the server's processor time by then
        self.over_cap = {"seconds": 0.0, "cpu_seconds": 0.0}  # the longest after a cap was set

    async def warm_up(self) -> None:
        """Compile everything, and derive the caps from what the server then holds."""
        server, agents, sessions = self.server, self.agents, []
        status = await server.wait(lambda s: s["models"] and s["models"][0]["state"] == "ready")
        server.on_gpu = not status["device"].startswith(("cpu", "mlx"))
        long = {"role": "user", "content": "x" * (CONTEXT - 256)}
        for model, message in ((HYBRID, long | {"image": 0}), (PLAIN, long), (EMBEDDER, None)):
            await server.unload()
            if message:
                await agents.send(server.http, Ask(0, f"{model}-a", CHAT, [message], 8))
            else:
                await self.embedders.learn()
            held = memories(await server.status())
            self.fixed[model] = max(each["weights"] + each["scratch"] for each in held)
            sessions.append(max(each["evictable"] for each in held))
            if message and server.on_gpu:  # the code that the tuner loads there stays loaded
                await server.wait(partial(tuned, model))
        agents.strays = 0.5
        await asyncio.gather(*(agents.send(server.http, agents.next_ask(n)) for n in range(AGENTS)))
        await asyncio.sleep(1.5)  # the overhead is measured once a second, when idle
        status, driver = await server.status(), server.driver()
        self.overhead = max(each["overhead"] for each in memories(status))
        self.unbooked = max(0, driver - status["memory"]["held"])
        self.room = 4 * max(sessions) + server.on_gpu * GROWTH["held_mib"] * MIB

    async def begin_phase(self, favoured: str, holds: str) -> bool:
        """False while the cap would leave too little beside what is loaded."""
        server, agents, fixed = self.server, self.agents, self.fixed
        chat = {"both": fixed[HYBRID] + fixed[PLAIN], "either": max(fixed[HYBRID], fixed[PLAIN])}
        part = offloading_bytes(server.home) if server.on_gpu else fixed[HYBRID] - self.expert_bytes
        chat["part"] = max(part, fixed[PLAIN])
        chat["all"] = chat["lull"] = 4 * chat["both"] + IDLE_ROOM  # for the MTP head and its steps
        cap = self.overhead + fixed[EMBEDDER] + chat[holds] + self.room
        in_the_way = holds == "part" and uses(await server.status(), HYBRID)
        if in_the_way or not await server.command("limit", memory=cap):
            agents.models, agents.strays = [PLAIN, HYBRID], 0.0
            await server.command("unload", model=HYBRID)
            return False
        if holds in ("part", "all"):  # its layout and its drafter are chosen when it loads
            await server.command("unload", model=HYBRID)
        self.cap, self.capped_at, self.capped_cpu = cap, time.monotonic(), server.cpu_seconds()
        agents.models = sorted(agents.models, key=lambda model: model != favoured)
        agents.strays = 0.5 if holds in ("both", "all") else 0.01
        agents.at_work = AGENTS
        return True

    async def begin_lull(self, until: float) -> bool:
        """False unless the MTP head has drafted by then.

        A GPU runs so small a model too quickly for any draft to pay. So the head's turn is just
        after a load, before mag has measured that.
        """
        server, agents = self.server, self.agents
        agents.at_work = 0
        await server.wait(at_rest)
        await server.command("unload", model=HYBRID)
        while time.monotonic() < until:
            if await agents.write_freely():
                server.count["lulls_with_mtp"] += 1
                agents.at_work = IN_A_LULL
                return True
            await asyncio.sleep(2)  # the head's steps are built in idle time
        return False

    async def reload(self, model: str) -> None:
        """Unload or load it, by mag's own command or by Ollama's."""
        server, draw = self.server, self.agents.random
        kind = draw.choice(["load", "unload"])
        if draw.random() < 0.5:
            await server.command(kind, model=model, **{"default": False} if kind == "load" else {})
        else:
            body = {"model": model} | ({"keep_alive": 0} if kind == "unload" else {})
            response = await server.http.post(OLLAMA_GENERATE, json=body)
            server.check(response.is_success, f"Ollama's {kind} got {response.text[:200]}")
            server.count[f"ollama_{kind}"] += 1

    async def operate(self, seconds: float, until: float) -> None:
        """Each phase of so many seconds has its own cap, compute share and favoured model."""
        server, agents = self.server, self.agents
        draw, phase_end = agents.random, 0.0
        while (now := time.monotonic()) < until:
            if now > phase_end and self.begun:
                server.count["phases"] += 1
                await server.command("limit", compute=draw.choice([100, 100, 100, 75, 40]))
            if now > phase_end:
                phase = PHASES[(server.count["phases"] - 1) % len(PHASES)]
                self.begun = await self.begin_phase(*phase)
                if self.begun and phase[1] == "lull":
                    self.begun = await self.begin_lull(until)
                phase_end = now + seconds * self.begun
            running = [s for s in (await server.status())["sessions"] if s["state"] != "resting"]
            session, chance = draw.choice(running or [None]), draw.random()
            if session and chance < 0.3:
                agents.cancels[session["agent"]] += 1
                await server.command("cancel", session=session["id"])
            elif session and chance < 0.5:
                await server.command("pause", session=session["id"])
                await asyncio.sleep(0.3)
                await server.command("resume", session=session["id"])
            elif chance > 0.96:
                await self.reload(draw.choice(list(self.fixed)))
            elif chance > 0.95:
                await server.command("release")
            await asyncio.sleep(0.5)

    async def watch(self, until: float) -> None:
        server = self.server
        states: dict[str, str] = {}
        while time.monotonic() < until:
            cap, since = self.cap, time.monotonic() - self.capped_at
            status, driver = await server.status(), server.driver()
            memory = max(memories(status), key=lambda each: each["held"])
            server.check(status["health"] == "ok" and not status["error"], f"{status['error']}")
            self.overhead = max(self.overhead, memory["overhead"])
            for model in status["models"]:
                before, states[model["id"]] = states.get(model["id"]), model["state"]
                server.count["loads_seen"] += model["state"] == "ready" != (before or "ready")
                server.count["swaps_seen"] += model["state"] == "waiting" != before
                server.count["looks_offloaded"] += bool(model["layout"])  # or split
            busy = {each["device"] for each in status["sessions"] if each["state"] == "decode"}
            server.count["looks_mtp"] += any(s["drafter"] == "mtp" for s in status["sessions"])
            server.count["looks_replicated"] += len(busy) > 1
            if cap == self.cap == status["limits"]["memory"] and memory["held"] > cap:
                taken = {"seconds": since, "cpu_seconds": server.cpu_seconds() - self.capped_cpu}
                self.over_cap = {k: max(v, round(taken[k], 1)) for k, v in self.over_cap.items()}
            if since > SETTLE_SECONDS and cap == self.cap == status["limits"]["memory"]:
                server.check(memory["held"] <= cap, f"the cap was passed: {states}")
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


def uses(status: Json, model: str) -> bool:
    """A cap just above its loaded weights would be accepted, and would shorten its context."""
    running = (each["model"] for each in status["sessions"] if each["state"] != "resting")
    loaded = (each["id"] for each in status["models"] if each["state"] != "unloaded")
    return any(name.startswith(model) for name in (*running, *loaded))


def tuned(model: str, status: Json) -> bool:
    own = next(each for each in status["models"] if each["id"] == model)
    return not own["tuning_enabled"] or (own["tuning"] or {}).get("state") == "done"


def memories(status: Json) -> list[Json]:
    """A cap holds for each device."""
    return [device["memory"] for device in status["devices"]] or [status["memory"]]
