"""The `agents` workload: sessions that fork from a leader and grow, with pauses for tools."""

import asyncio
import random
import statistics

from mag.bench import text
from mag.bench.client import AGENT, BenchClient, TimedReply, cached_share, check_room, decode_rate
from mag.bench.connection import connect
from mag.bench.results import Row
from mag.bench.targets import Target
from mag.bench.watch import POLL_SECONDS, Watch
from mag.bench.workloads import Parameters
from mag.chat import Message

TURNS = 6  # after the leader's first
PAUSE_SECONDS = (0.1, 1.0)  # the least and the most that a tool takes
_LEAST_RESULT = 24  # tokens of a tool's result, with the template's own
_SETTLE_POLLS = 20
_ROLE = "Agent {nonce} explains Python's documentation to a programmer. Its notes:\n\n{notes}"
_TASK = "Explain your notes at length."
_RESULT = "Search {number} found:\n{found}\nExplain it at length."


def measure(target: Target, parameters: Parameters, watch: Watch) -> None:
    depths, sessions, tokens = parameters.depth, parameters.sessions, parameters.tokens
    least = 2 * TURNS * (tokens + _LEAST_RESULT)  # half of the context is turns
    check_room(target, depths, tokens, least=least, sessions=sessions)

    async def work() -> None:
        client = connect(target, watch)
        await client.prepare()
        ruler = await text.Ruler.measure(client, depths)
        for depth in depths:
            watch.add(await _Team(client, ruler, watch, depth, sessions, tokens).play())

    watch.wait(work())


class _Team:
    """Agent 0 leads. Each other one takes its history at some turn, and goes its own way."""

    def __init__(
        self,
        client: BenchClient,
        ruler: text.Ruler,
        watch: Watch,
        depth: int,
        size: int,
        tokens: int,
    ) -> None:
        self._client, self._ruler, self._watch = client, ruler, watch
        self._depth, self._tokens, self._nonce = depth, tokens, text.nonce()
        self._names = [f"{self._nonce[:4]}-{agent + 1}" for agent in range(size)]
        self._replies: list[list[TimedReply]] = [[] for _ in range(size)]

    async def play(self) -> Row:
        notes = self._ruler.filling(self._depth // 2, self._depth, _ROLE + _TASK)
        role = Message("system", _ROLE.format(nonce=self._nonce, notes=notes))
        history = await self._turn(0, [role, Message("user", _TASK)])
        forks = []
        for turn in range(TURNS):
            forks += [
                asyncio.create_task(self._follow(agent, history, turn))
                for agent in range(1, len(self._names))
                if (agent - 1) % (TURNS // 2) == turn
            ]
            history = await self._after_tool(0, history, turn)
        await asyncio.gather(*forks)

        cold, *forked = (replies[0] for replies in self._replies)
        warm = [reply for replies in self._replies for reply in replies[1:]]
        rates = [rate for reply in (cold, *forked, *warm) if (rate := decode_rate([reply]))]
        return {
            "depth": self._depth,
            "sessions": len(self._names),
            "cold_ttft_s": cold.wait,
            "fork_ttft_s": statistics.median(reply.wait for reply in forked) if forked else None,
            "warm_ttft_s": statistics.median(reply.wait for reply in warm),
            "worst_ttft_s": max(reply.wait for reply in (*forked, *warm)),
            "cached": cached_share([*forked, *warm]),
            "agent_tok_s": statistics.median(rates) if rates else None,
            "bytes_per_agent": await self._memory(),
        }

    async def _follow(self, agent: int, history: list[Message], first: int) -> None:
        for turn in range(first, TURNS):
            history = await self._after_tool(agent, history, turn)

    async def _after_tool(self, agent: int, history: list[Message], turn: int) -> list[Message]:
        """Results come as the user's messages, which every template can render."""
        seed = f"{self._depth} {agent} {turn}"
        await asyncio.sleep(random.Random(seed).uniform(*PAUSE_SECONDS))
        known = self._replies[agent][-1] if self._replies[agent] else self._replies[0][turn]
        room = (self._depth - known.prompt_tokens - known.output_tokens) // (TURNS - turn)
        length = self._ruler.characters(room - self._tokens - _LEAST_RESULT)
        result = _RESULT.format(number=agent * TURNS + turn, found=text.prose(length, seed))
        return await self._turn(agent, [*history, Message("user", result)])

    async def _turn(self, agent: int, messages: list[Message]) -> list[Message]:
        self._watch.stage(f"running agents to depth {self._depth}")
        reply = await self._client.chat(messages, self._tokens, self._names[agent], keep=True)
        self._replies[agent].append(reply)
        return [*messages, Message("assistant", reply.text)]

    async def _memory(self) -> int | None:
        """What the agents hold on the device, with shared bytes counted once, over their number.

        Every fork branches off the leader, so all that is shared is part of the leader's.
        """
        for _ in range(_SETTLE_POLLS):  # a snapshot may be older than the last reply
            await asyncio.sleep(POLL_SECONDS)
            if (snapshot := await self._client.snapshot()) is None:
                break
            ours = [s for s in snapshot.sessions if s.agent == AGENT and s.name in self._names]
            if len(ours) == len(self._names) and all(s.state == "resting" for s in ours):
                total = sum(s.own_bytes for s in ours) + max(s.shared_bytes for s in ours)
                return total // len(ours)
        return None
