"""Prose of any length, from the language reference that Python ships for `help()`."""

import functools
import random
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from mag.bench.client import BenchClient
from mag.chat import Message
from mag.errors import MagError

_SHORTEST, _FIRST_PROBE, _PROBE_TOKENS = 120, 128, 1024  # characters, characters, tokens
_CODE = re.compile(r"::=|>>>|[-=*]{4}|\+--|^ {3}", re.MULTILINE)


@functools.cache
def paragraphs() -> tuple[str, ...]:
    """In the reference's order, each once, without headings, tables, grammar or code."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise MagError("this Python lacks pydoc_data, the text that the workload reads") from None
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if not _CODE.search(block))
    ascii_only = (block.encode("ascii", "ignore").decode() for block in prose)
    return tuple(dict.fromkeys(block for block in ascii_only if len(block) >= _SHORTEST))


def prose(characters: int, seed: object) -> str:
    """Shuffled paragraphs, so that all stretches have much the same characters to a token."""
    order, chosen, length = random.Random(str(seed)), [], 0
    while length < characters + 2:
        for paragraph in order.sample(paragraphs(), len(paragraphs())):
            chosen.append(paragraph)
            length += len(paragraph) + 2
    return "\n\n".join(chosen)[: max(0, characters)].rpartition(" ")[0]


def nonce() -> str:
    """An opening that no server has in its cache."""
    return f"{secrets.randbelow(10**9):09}"


@dataclass(frozen=True)
class Ruler:
    """A measure of text in tokens that needs no tokenizer, which a server does not share.

    An engine in this process is sized in the same way, so that both get prompts of one length.
    """

    frame: int  # tokens that the template puts around a message
    characters_per_token: float

    @staticmethod
    async def measure(client: BenchClient, depths: Sequence[int]) -> "Ruler":
        frame = await client.count([Message("user", ".")]) - 1

        async def probe(characters: int) -> Ruler:
            sample = prose(max(characters, _FIRST_PROBE), "ruler")
            tokens = await client.count([Message("user", sample)]) - frame
            if tokens < 1:
                raise MagError("the server's counts of prompt tokens do not grow with the prompt")
            return Ruler(frame, len(sample) / tokens)

        rough = await probe(_FIRST_PROBE)
        return await probe(rough.characters(min(max(depths) * 3 // 4, _PROBE_TOKENS)))

    def characters(self, tokens: int) -> int:
        return round(tokens * self.characters_per_token)

    def filling(self, depth: int, seed: object, beside: str = "") -> str:
        """Prose that makes a prompt of about `depth` tokens together with `beside`."""
        return prose(self.characters(depth - self.frame) - len(beside), seed)
