"""The ops that models are written in. `reference.py` defines what each computes.

A step is sessions x q tokens, and a value has a row for each. Fields marked "fused" are filled
only by `fusion.py`; a backend runs an op with or without them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mag.kernels.structure import Op as Op
from mag.kernels.structure import Part
from mag.kernels.structure import Value as Value
from mag.kernels.structure import substitute as substitute
from mag.kernels.weights import Weight

CONV_RING = 4  # inputs that a convolution keeps: position p is in row p % CONV_RING
Activation = Literal["linear", "silu", "gelu", "relu2"]  # gelu in its tanh form; relu squared


@dataclass(frozen=True)
class Scaling(Part):
    """RMS normalisation over each run of a row, then times `weight`, repeated along the row."""

    weight: Weight
    eps: float
    group: int = 0  # the length of a run, where `weight` spans the row and runs are shorter

    @property
    def run(self) -> int:
        return self.group or self.weight.size


@dataclass(frozen=True)
class Filter(Part):
    """A causal depthwise convolution. Its state is float32 [CONV_RING, width]."""

    weight: Weight  # float32 [width, taps], oldest tap first; taps <= CONV_RING
    bias: Weight | None = None  # float32 [width]
    activation: Literal["linear", "silu"] = "silu"


@dataclass(frozen=True, eq=False)
class Store(Part):
    """One layer's keys and values: in the session's pages, or with a window, in its state."""

    heads: int
    head_dim: int  # a multiple of 32
    window: int = 0  # a query at position p sees no position below p - window + 1

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True, eq=False)
class Begin(Op):
    """Opens a step: fills the `batch` table from the `plan` and `sessions` tables.

    A drafter's graph holds further ones, to go on at later positions. An `Embed` follows each.
    """

    ahead: int = 0  # added to each row's START


@dataclass(frozen=True, eq=False)
class Embed(Op):
    out: Value
    table: Weight
    scale: float = 1.0
    ids: Value | None = None  # an index of width 1, in place of the step's tokens


@dataclass(frozen=True, eq=False)
class Norm(Op):
    out: Value
    x: Value
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """activation(x) * up"""

    out: Value
    x: Value
    activation: Activation
    up: Value | None = None


@dataclass(frozen=True, eq=False)
class Softcap(Op):
    """limit * tanh(x / limit)"""

    out: Value
    x: Value
    limit: float


@dataclass(frozen=True, eq=False)
class Add(Op):
    """(residual + scaling(x) * scale * sigmoid(gate)) * gain, where `gate` has width 1."""

    out: Value
    residual: Value
    x: Value
    scale: float = 1.0
    gate: Value | None = None
    gain: Weight | None = None  # float32 [1]
    scaling: Scaling | None = None  # fused; one run spans the row


@dataclass(frozen=True)
class Columns(Part):
    x: Value
    first: int
    count: int


@dataclass(frozen=True, eq=False)
class Join(Op):
    """Columns of other values, side by side."""

    out: Value
    parts: tuple[Columns, ...]


@dataclass(frozen=True)
class Product(Part):
    """y = activation(weight @ x) * (up @ x); out = residual + y * scale * sigmoid(gate)"""

    out: Value
    weight: Weight
    scale: float = 1.0
    up: Weight | None = None  # fused; its layout may differ from `weight`'s
    residual: Value | None = None  # fused
    gate: Value | None = None  # fused
    activation: Activation = "linear"  # fused


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """Products of one input."""

    x: Value
    products: tuple[Product, ...]  # several when fused
    scaling: Scaling | None = None  # fused: applied to x first; one run spans the row
    out_scaled: Value | None = None  # fused: where another op also reads the scaled x
    route: Route | None = None  # fused: runs after the products, and may read one of them


@dataclass(frozen=True, eq=False)
class Route(Op):
    """The experts with the largest score + bias, best first; the lower index wins a tie.

    A score is exp(logit) or sigmoid(logit). An expert's weight is its score over the sum of the
    chosen ones' scores and `eps`, times `scale` and its gain. Only "sigmoid" takes `bias` or `eps`.
    """

    out_ids: Value
    out_weights: Value
    logits: Value
    score: Literal["softmax", "sigmoid"] = "softmax"
    bias: Weight | None = None  # float32 [experts]
    gains: Weight | None = None  # likewise
    scale: float = 1.0
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """residual + scale * sum over the routed experts of weight * down(hidden)

    hidden = activation(gate x) * up x, or with no `gate`, activation(up x).
    """

    out: Value
    x: Value
    ids: Value
    weights: Value
    gate: Weight | None
    up: Weight
    down: Weight
    scale: float = 1.0  # fused
    residual: Value | None = None  # fused
    activation: Activation = "silu"

    @property
    def count(self) -> int:
        return self.up.shape[0]


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Normalise and rotate q and k, append k and v to the store, attend, times sigmoid(gate).

    Rotation pairs (i, i + n) for the n `frequencies`; the rest of a head is left alone. Every
    key and value is read back as stored, the step's own too, so chunking changes no result.

    Without `k` and `v` it reads what an earlier op has appended. If that store has a window, no
    other windowed store is appended to in between.
    """

    out: Value
    q: Value
    k: Value | None
    v: Value | None
    store: Store
    scale: float
    frequencies: Weight | None  # float32 [n], radians per position
    q_scaling: Scaling | None = None
    k_scaling: Scaling | None = None
    gate: Value | None = None
    # The newest position that a row sees: its own, the step's last, or the last before the step.
    # The last two are for tentative steps, which never start at position 0.
    sight: Literal["own", "step", "past"] = "own"

    @property
    def head_dim(self) -> int:
        return self.store.head_dim

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.store.heads


@dataclass(frozen=True, eq=False)
class Append(Op):
    """What `Attention` does with k and v, with no query."""

    k: Value
    v: Value
    store: Store
    frequencies: Weight | None
    k_scaling: Scaling | None = None


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """filter(x) * gate. A filter's inputs before position 0 are zero, whatever its state holds."""

    out: Value
    x: Value
    filter: Filter
    gate: Value | None = None


@dataclass(frozen=True, eq=False)
class Delta(Op):
    """The gated delta rule, then `scaling` on each head, times silu(z).

    Its state is float32, heads x key_dim x value_dim in an order of the backend's choosing.
    At position 0 it counts as zero, whatever it holds.
    """

    out: Value
    qkv: Value  # [queries, keys, values]
    z: Value
    alpha: Value  # log decay = decay * softplus(alpha + bias), for each value head
    beta: Value  # write strength = sigmoid(beta)
    decay: Weight  # float32 [heads], negative
    bias: Weight  # float32 [heads]
    scaling: Scaling
    key_heads: int
    tiled: bool  # value head h reads key head h % key_heads, else h // (heads / key_heads)
    filter: Filter | None = None  # fused: applied to qkv first; SiLU, and no bias

    @property
    def heads(self) -> int:
        return self.alpha.width

    @property
    def value_dim(self) -> int:
        return self.z.width // self.heads

    @property
    def key_dim(self) -> int:
        return (self.qkv.width - self.z.width) // (2 * self.key_heads)

    @property
    def state_size(self) -> int:
        return self.z.width * self.key_dim


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Mamba-2's selective scan. With t = softplus(step + bias), for each head:

    state = state * exp(decay * t) + t * outer(B, x); out = (C @ state + skip * x) * silu(z)

    Head h reads B and C of group h // (heads / groups). Its state is kept as `Delta`'s is.
    """

    out: Value
    xbc: Value  # [x of each head, B of each group, C of each group]
    z: Value
    step: Value  # for each head
    decay: Weight  # float32 [heads], negative
    bias: Weight  # float32 [heads]
    skip: Weight  # float32 [heads]
    groups: int
    filter: Filter | None = None  # fused: applied to xbc first

    @property
    def heads(self) -> int:
        return self.step.width

    @property
    def head_dim(self) -> int:
        return self.z.width // self.heads

    @property
    def state_dim(self) -> int:
        return (self.xbc.width - self.z.width) // (2 * self.groups)

    @property
    def state_size(self) -> int:
        return self.z.width * self.state_dim


@dataclass(frozen=True, eq=False)
class Blend(Op):
    """A convolution over one step's rows alone, whose taps vary by row and group of columns.

    out[i, c] = sum over t <= i of (base[t, c] + change[i, t, group of c]) * x[i - t, c]
    """

    out: Value
    x: Value
    base: Weight  # float32 [taps * width]
    change: Value  # [taps * groups]

    @property
    def taps(self) -> int:
        return self.base.size // self.x.width

    @property
    def groups(self) -> int:
        return self.change.width // self.taps


@dataclass(frozen=True, eq=False)
class Last(Op):
    """The row of each session's last token, or of its token number `row` in the step."""

    out: Value
    x: Value
    row: int | None = None


@dataclass(frozen=True, eq=False)
class Pick(Op):
    """The index of the largest logit + bonus. The lower index wins a tie, and NaN never does."""

    out: Value
    logits: Value
    bonus: Value | None = None
    among: int = 0  # if set, only so many of the largest logits compete; at most 16


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Closes a step: draws each session's next token and commits its length. See `control.py`."""

    logits: Value


Recurrent = Conv | Delta | Scan  # the ops whose state a tentative step leaves alone
