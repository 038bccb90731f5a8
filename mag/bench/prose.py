"""The `prose` workload: fill the context with a text, and have its last passage repeated."""

import asyncio
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from mag.bench import text
from mag.bench.client import BenchClient, TimedReply, check_room, decode_rate, prefill_rate
from mag.bench.connection import connect
from mag.bench.targets import Target
from mag.bench.watch import Watch
from mag.bench.workloads import Parameters
from mag.chat import Message

LEAST_DEPTH = 256
_PROMPT = (
    "Text {nonce}\n\n{filling}\n\nLast passage:\n{passage}\n\n"
    'Repeat the last passage word for word, from "{opening}" to its end.'
)


@dataclass(frozen=True)
class Round:
    """The replies at one depth, and the passages that they should repeat."""

    prefill: Sequence[TimedReply]
    decode: Sequence[TimedReply]
    passages: Sequence[str]


def measure(target: Target, parameters: Parameters, watch: Watch) -> None:
    depths, sessions, tokens = parameters.depth, parameters.sessions, parameters.tokens
    check_room(target, depths, tokens, least=LEAST_DEPTH, sessions=sessions)

    async def work() -> None:
        client = connect(target, watch)
        await client.prepare()
        ruler = await text.Ruler.measure(client, depths)
        for depth in depths:
            watch.stage(f"measuring depth {depth}")
            done = await one_round(client, ruler, depth, sessions, tokens)
            copied = map(faithfulness, done.passages, (reply.text for reply in done.decode))
            watch.add(
                {
                    "depth": depth,
                    "sessions": sessions,
                    "prompt_tokens": round(statistics.mean(r.prompt_tokens for r in done.prefill)),
                    "output_tokens": round(statistics.mean(r.output_tokens for r in done.decode)),
                    "prefill_tok_s": prefill_rate(done.prefill),
                    "decode_tok_s": decode_rate(done.decode),
                    "copied": statistics.mean(copied),
                }
            )

    watch.wait(work())


async def one_round(
    client: BenchClient, ruler: text.Ruler, depth: int, sessions: int, tokens: int
) -> Round:
    """Several sessions first read their prompts and then ask again, so that they decode together.

    In one go, the first would be done before the last had begun.
    """
    length = ruler.characters(min(tokens * 5 // 4 + 8, depth // 2))  # outlasts the reply
    passages = [text.prose(length, ("passage", i)) for i in range(sessions)]
    prompts = []
    for i, passage in enumerate(passages):
        parts = {"nonce": text.nonce(), "passage": passage, "opening": passage[:40]}
        filling = ruler.filling(depth, (depth, i), _PROMPT.format(filling="", **parts))
        prompts.append([Message("user", _PROMPT.format(filling=filling, **parts))])

    async def ask(tokens: int) -> list[TimedReply]:
        chats = (
            client.chat(p, tokens, str(i), keep=sessions > 1) for i, p in enumerate(prompts, 1)
        )
        return await asyncio.gather(*chats)

    first = await ask(tokens if sessions == 1 else 1)
    return Round(first, first if sessions == 1 else await ask(tokens), passages)


def faithfulness(passage: str, reply: str) -> float:
    """The share of the reply's words that follow the passage, in runs of three or more."""
    words = reply.split()
    runs = SequenceMatcher(None, passage.split(), words, autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= 3) / len(words) if words else 0.0
