"""Qwen4's hyper-connections: several residual streams, which take the place of a layer's norms."""

from __future__ import annotations

from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops import RMSNorm, Value
from mag.kernels.ir.ops.expression import ACTIVATIONS, read, sigmoid
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams
from mag.models.parts import Parts

_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


def names(name: str, module: str) -> dict[str, str]:
    """Of a connection's tensors, from its name in GGUF and in safetensors."""
    return {f"{name}_{ours}": f"{module}.{theirs}" for ours, theirs in _PARTS.items()}


def stream_count(p: Parts) -> int:
    if (count := p.integer("hyper_connection.count", "hc_count", least=2)) > 16:
        raise p.error(f"has {count} residual streams: at most 16 are supported")
    return count


def stream_norm(p: Parts, name: str) -> RMSNorm:
    """Of each stream by itself. It multiplies by 1 + w, and GGUF stores the sum."""
    weight = p.vector(name, stream_count(p) * p.width, lambda w: w + (not p.gguf))
    return RMSNorm(weight, p.eps, p.width)


class Streams:
    """The residual streams, as a model goes from layer to layer.

    An addition to them is recorded only when they are next read, so that one op also normalises.
    """

    def __init__(self, t: Tracer, streams: Value) -> None:
        self._t, self._streams = t, streams
        self._shares: Value | None = None  # of the next addition, for each stream
        self._added: Value | None = None

    def raw(self) -> Value:
        self._settle(None)
        return self._streams

    def read(self, p: Parts, name: str, *, last: bool = False) -> Value:
        """A block's input, by the connection `name`. Unless it is the `last`, `add` follows."""
        t, count, norm = self._t, stream_count(p), stream_norm(p, f"{name}_norm")
        normed = self._settle(norm) or t.rms_norm(self._streams, norm)
        rank = p.integer("hyper_connection.low_rank", "hc_lowrank")
        rows = {f"{name}_down": rank} | ({} if last else {f"{name}_inject": count})
        down, *inject = p.split(f"{name}_down_inject", rows, columns=normed.width)
        low = read(t.linear(normed, p.weight(down))) * (1 / count)
        low_rank = t.compute(ACTIVATIONS["silu"](low))
        if inject:
            logits = t.linear(normed, p.weight(inject[0], exact=True), wide=True)
            self._shares = t.compute(2 * sigmoid(read(logits) * (1 / count)), wide=True)
        gates = t.linear(low_rank, p.matrix(f"{name}_up", normed.width, rank))
        return t.record(MixStreams.of(t.compute(sigmoid(gates) * normed), count))

    def add(self, x: Value) -> None:
        self._added = x

    def _settle(self, norm: RMSNorm | None) -> Value | None:
        """Returns the streams after `norm`, if there was an addition to record."""
        if not (self._added and self._shares):
            return None
        op = AddToStreams.of(self._streams, self._added, self._shares, norm)
        self._streams, self._added = self._t.record(op), None
        return op.out_normed
