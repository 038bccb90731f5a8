"""What is kept of a request. No field holds any of its text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RequestRecord:
    """A request that the engine took on, once it has ended."""

    time: float  # of its end, in seconds since the epoch
    person_id: str = ""
    person: str = ""
    agent: str = ""
    model: str = ""  # as it was asked for, so an adapter has its own name
    task: str = "generate"  # or embed, or rerank
    outcome: str = "stop"  # or stop_string, length, cancelled, or error
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    queue_seconds: float = 0.0  # these four add up to its whole time
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    first_token_seconds: float | None = None  # from submission
    joules: float | None = None  # None without a power sensor
    miss_cause: str = ""  # a word, where less was cached than could be
    miss: str = ""  # the same as a clause

    @property
    def seconds(self) -> float:
        return self.queue_seconds + self.load_seconds + self.prefill_seconds + self.decode_seconds

    @property
    def decode_speed(self) -> float | None:
        """Tokens a second. The first token is the prefill's."""
        decoded = self.output_tokens - 1
        return decoded / self.decode_seconds if decoded > 0 and self.decode_seconds else None

    @property
    def line(self) -> str:
        """As the log has it."""
        tokens = f"{self.prompt_tokens} tokens in ({self.cached_tokens} cached)"
        if self.task == "generate":
            tokens += f", {self.output_tokens} out"
        split = (
            f"queue {self.queue_seconds:.2f}, load {self.load_seconds:.2f}, "
            f"prefill {self.prefill_seconds:.2f}, decode {self.decode_seconds:.2f}"
        )
        who, miss = sender(self.person, self.agent), self.miss and f"; cache miss: {self.miss}"
        took = f"{self.seconds:.2f} s ({split})"
        return f"{who}: {tokens} in {took} on {self.model}, {self.outcome}{miss}"


@dataclass(frozen=True)
class ErrorRecord:
    """A request that was answered with an error that the engine had no part in."""

    time: float
    status: int
    person_id: str = ""
    person: str = ""
    agent: str = ""


def sender(person: str, agent: str) -> str:
    """Who a line of the log is about."""
    return "/".join(name[:80] for name in (person, agent) if name) or "a request"


def is_refusal(status: int) -> bool:
    """Whether an HTTP status turns a request away, as against failing at it."""
    return status < 500 or status in (501, 503)
