"""Log-probabilities as OpenAI's APIs write them."""

import codecs
import functools
import re
from bisect import bisect_left, bisect_right

from mag.engine import Token
from mag.formats.tokenizer import Tokenizer
from mag.server.errors import Json
from mag.server.reply import Block, Reply


def finite(logprob: float | None) -> float:
    """JSON has no infinity, and the API writes this figure in its place."""
    return logprob if logprob is not None and logprob > -9999.0 else -9999.0


def token_logprobs(token: Token, tokenizer: Tokenizer) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        spelt = tokenizer.token_bytes(token)
        text = spelt.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(spelt)}

    top = [entry(*alternative) for alternative in token.alternatives]
    return entry(token.id, token.logprob) | {"top_logprobs": top}


def completion_logprobs(tokens: list[Token], tokenizer: Tokenizer) -> Json:
    """In the older form, where alternatives go by their text. So half a character is spelt out."""

    @functools.cache
    def name(token: int) -> str:
        spelt = tokenizer.token_bytes(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def likeliest(token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, logprob in token.alternatives:
            top.setdefault(name(other), finite(logprob))
        return top

    return {
        "tokens": [name(token.id) for token in tokens],
        "token_logprobs": [finite(token.logprob) for token in tokens],
        "top_logprobs": list(map(likeliest, tokens)),
    }


class TextLogprobs:
    """Finds the tokens that wrote a block of text, among those of reasoning, markup and calls."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer) -> None:
        self._reply, self._tokenizer = reply, tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._written = ""
        self._tokens: list[Token] = []
        self._bounds = [0]  # of the tokens, as offsets into `_written`
        self._starts: list[int] = []  # of the blocks, likewise

    def add(self, tokens: list[Token]) -> None:
        texts = [self._decoder.decode(self._tokenizer.token_bytes(token.id)) for token in tokens]
        for text in texts:
            self._bounds.append(self._bounds[-1] + len(text))
        self._written += "".join(texts)
        self._tokens += tokens

    def within(self, block: Block, start: int, end: int) -> list[Json]:
        """For the tokens that begin in this part of a block's text, or reach into the block."""
        offset, bounds = self._start_of(block), self._bounds
        first = bisect_left(bounds, offset + start)
        if start == 0:
            first = min(first, bisect_right(bounds, offset) - 1)
        tokens = self._tokens[first : bisect_left(bounds, offset + end)]
        return [token_logprobs(token, self._tokenizer) for token in tokens]

    def _start_of(self, wanted: Block) -> int:
        blocks, starts = self._reply.blocks, self._starts
        for block in blocks[len(starts) : wanted.index + 1]:
            at = starts[-1] + len(_prose(blocks[len(starts) - 1])) if starts else 0
            # A block starts the reply or follows markup, which ends in a bracket.
            opening = re.compile(rf"(?:^|[>\]])\s*?({re.escape(_prose(block)[:64])})")
            found = opening.search(self._written, at)
            starts.append(found.start(1) if found else at)
        return starts[wanted.index]


def _prose(block: Block) -> str:
    """Arguments are rewritten as JSON, so they are not to be found in what the model wrote."""
    return "" if block.kind == "call" else block.text
