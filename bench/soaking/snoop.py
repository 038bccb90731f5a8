"""One person, who looks for what belongs to another."""

import asyncio
import time
from dataclasses import replace

from soaking.agents import Agents
from soaking.asks import CHAT, RESPONSES, Ask
from soaking.server import PEOPLE

_OPENING = 32  # tokens that any two prompts may have in common


async def snoop(agents: Agents, until: float) -> None:
    server, draw = agents.server, agents.random
    while time.monotonic() < until:
        holder, other = draw.sample(range(len(PEOPLE)), 2)
        secret = {"role": "user", "content": draw.randbytes(100).hex()}
        ask = Ask(holder, agents.models[0], RESPONSES, [secret], 4)
        stored = await agents.send(server.http, ask)
        copied = await agents.send(server.http, replace(ask, agent=other, route=CHAT))
        server.check(copied.cached < _OPENING, "a person got another's cached prefix")
        for agent, wanted in ((holder, 200), (other, 404)) if not stored.error else ():
            got = await server.http.get(f"{RESPONSES}/{stored.id}", headers=server.key_of(agent))
            server.check(got.status_code == wanted, f"a stored response got {got.status_code}")
        status = (await server.http.get("/mag/status", headers=server.key_of(other))).json()
        shown = {session["person"] for session in status["sessions"]}
        server.check(shown <= {[*PEOPLE][other]}, "a person saw another's session")
        server.count["snoops"] += 1
        await asyncio.sleep(2)
