"""The tables through which the host steers a step. They are int32 and live on the device.

The host writes `plan` and `tokens`. `PrepareBatch` turns them into `batch`, which other kernels
read. `Sample` writes `sampled` and advances `sessions`, so the next step can be queued before this
one's tokens are known. A session that samples a stop token, or reaches its limit, halts: steps
already queued then have a count of 0 for it and leave its pages and state alone.

Where the model's logits hold a NaN or an infinity, before any bias or mask, the sample is
NOT_FINITE and the session halts. Its KV and state are then of no use. Its TOKEN stays within the
vocabulary.

A verify step checks drafts. A row's tokens are the last sampled one and then the drafts. The
forward pass writes KV but no recurrent state. `Sample` samples at each token in turn, just as plain
steps would, and goes on while the sample equals the next draft and does not halt. It sets the row's
COUNT in `batch` to the number of samples. The recurrent ops then run again, and write their state.

Adjacent rows whose pages begin alike form a group, and attention reads that prefix once for all.

    plan       [row, PlanField]
    tokens     [FIRST + i]              a token, or PREVIOUS for the session's last sampled one
    batch      [row, BatchField]        rows at and past COUNT are padding and hold anything
    sessions   [slot, SESSION_FIELDS]   SessionField, then stop tokens padded with -1
    pages      [slot, position // PAGE_TOKENS]
    seen       [slot, token]            2 * times sampled + (1 if in the prompt)
    bias       [slot, token]            float32
    masks      [sample, token // 32]    bit token % 32 allows the token
    sampled    [sample]                 the token, NOTHING or NOT_FINITE

A sample's number is its row, or in a verify step, row * q + i.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

PAGE_TOKENS = 64
PREVIOUS = -1
NOTHING = -1
NOT_FINITE = -2
NO_SLOT = -1
ROW_FIELDS = 8
SESSION_FIELDS = 32
MAX_STOPS = 16
FIRST_SLOTS = 16  # that are ready after a load; further ones take memory only once they are needed
VERIFY_TOKENS, VERIFY_ROWS = 16, 64  # the most in such a step: of one session, and of all
MIXED_CHUNKS = 4  # the most sessions that prefill in one step
WHOLE_IMAGE_TOKENS = 1152  # the most of an image that must be read in one step
RING_SPARE = 32  # the longest step that fits a window's ring beside the window


class PlanField(IntEnum):
    """The columns of the `plan` table."""

    SLOT = 0  # or NO_SLOT, in a row that only counts a mixed step's rows
    COUNT = 1
    SAMPLE = 2  # 0 in the middle of a prompt
    MASKED = 3
    FIRST = 4  # from here on, copied to `batch`
    SHARED = 5
    MEMBERS = 6
    BEHIND = 7


class BatchField(IntEnum):
    """The columns of the `batch` table."""

    SLOT = 0
    COUNT = 1  # the tokens accepted into KV and recurrent state; 0 for a halted session
    START = 2  # position of the row's first token
    FINISHED = 3  # in row 0: programs of the running launch, where it counts them; else 0
    FIRST = 4  # the row of its first token among the step's values
    SHARED = 5  # tokens of the prefix that its group reads together; 0 outside a group
    MEMBERS = 6  # of the group that it leads; else 0
    BEHIND = 7  # rows back to its group's leader


class SessionField(IntEnum):
    """The columns of the `sessions` table."""

    LENGTH = 0  # tokens in KV
    TOKEN = 1  # the last sampled, not yet in KV
    HALTED = 2
    LIMIT = 3  # halt on sampling a token when LENGTH has reached this
    SEED_LOW = 4
    SEED_HIGH = 5
    TOP_K = 6
    ADJUSTED = 7  # whether `seen` and `bias` apply
    TEMPERATURE = 8  # from here on, float32 bits
    TOP_P = 9
    MIN_P = 10
    REPETITION = 11
    PRESENCE = 12
    FREQUENCY = 13
    SHIFT = 14  # an integer that RoPE adds: under M-RoPE, images take fewer positions than tokens
    ADAPTER = 15  # an integer: its LoRA adapter's number, or 0
    STOPS = 16


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: penalties, bias, mask, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt and the reply
    presence_penalty: float = 0.0  # on the reply
    frequency_penalty: float = 0.0  # on the reply
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0

    @property
    def adjusts(self) -> bool:
        penalties = (self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty)
        return any(penalties) or bool(self.logit_bias)
