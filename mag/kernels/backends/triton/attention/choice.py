"""The ways in which attention can run, by size of step, width of head and card.

A config with "window_kib" is for `prefill.py`, one with "consumers" for `hopper.py`, one with
"resident" for `hopper_token.py`, any other with "m" for `flash.py`, and the rest for `decode.py`.
"""

from collections.abc import Mapping

from mag.kernels.backends.triton.attention import decode, flash, hopper, hopper_token, prefill
from mag.kernels.backends.triton.attention.append_kv import launch_append
from mag.kernels.backends.triton.attention.work import launch_join, shares_prefixes
from mag.kernels.backends.triton.core.launch import Card, Site, around
from mag.kernels.backends.triton.core.registry import CANDIDATES, LOWERINGS
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType

Configs = list[Mapping[str, int]]
_EXPANDED_KIB, _HOPPER_EXPANDED_KIB = 64 << 10, 192 << 10
_BY_KEY = {"consumers": hopper, "resident": hopper_token, "m": flash}


@CANDIDATES.register(ops.Attention)
def candidates(op: ops.Attention, shape: Shape, kv: KvType, card: Card) -> Configs:
    if shape.tokens == 1:
        portable = _decoding(op, kv, card)
        own = hopper_token.suits(op, kv, card)
        return [*hopper_token.candidates(op), portable[0]] if own else portable
    pairs = shape.tokens * op.heads // op.kv_heads
    if shape.tokens <= VERIFY_TOKENS:
        return _tiled(op, pairs, kv, card)
    expands = shape.sessions == 1 and shape.tokens >= 1024 and kv != "f16" and op.sight == "own"
    portable = _prefilling(op, expands, card)
    if not hopper.suits(op, kv, card):
        return portable
    return [{**_on_hopper(pairs), "expanded_kib": _HOPPER_EXPANDED_KIB}, portable[0]]


@LOWERINGS.register(ops.Attention)
def lower(op: ops.Attention, site: Site) -> None:
    if "window_kib" in site.config:
        return prefill.lower(op, site)
    configs = [site.config]
    if shares_prefixes(op, site):
        pairs = site.shape.rows * op.heads // op.kv_heads
        configs.append(_tiled(op, pairs, site.frame.kv, site.card)[0])
    kernels = [next((k for key, k in _BY_KEY.items() if key in c), decode) for c in configs]
    works = [k.plan(op, site, configs[i], i > 0) for i, k in enumerate(kernels)]
    queries = launch_append(op, site)
    for kernel, config, work in reversed([*zip(kernels, configs, works, strict=True)]):
        kernel.launch(op, site, config, work, queries)
    launch_join(op, site, *works)


def _tiled(op: ops.Attention, pairs: int, kv: KvType, card: Card) -> Configs:
    """For a span of at most so many pairs, in a short step."""
    if card.gfx:
        return _on_amd(op, pairs)
    portable = _verifying(op, pairs, kv, card)
    return [_on_hopper(pairs), portable[0]] if hopper.suits(op, kv, card) else portable


def _on_hopper(pairs: int) -> Mapping[str, int]:
    return {"consumers": 1 if pairs <= 64 else 2}


def _on_amd(op: ops.Attention, pairs: int) -> Configs:
    """AMD's matrix instructions take 16 queries, where `decode.py` may have 8. On RDNA3 each half
    of a warp holds all of an operand, so whole heads would spill, and are read in slices.
    """
    m = 32 if pairs > 16 and op.head_dim <= 128 else 16
    n, warps = (32, 8) if op.head_dim > 256 else (64, 4)
    default = {"m": m, "n": n, "slice": 64, "warps": warps, "stages": 1, "waves": 2}
    return around(default, {"waves": 4}, {"waves": 1})


def _decoding(op: ops.Attention, kv: KvType, card: Card) -> Configs:
    if card.gfx:
        return _on_amd(op, op.heads // op.kv_heads)
    if op.head_dim > 256:
        tiled = around(_broad(16, card), {"waves": 1})
        direct = around({"warps": 4, "waves": 3}, {"waves": 2}, {"warps": 2, "waves": 4})
    else:
        stages = 3 if card.roomy else 2
        waves = 4 if op.head_dim <= 64 and not op.kv_cache.window else 2
        tiled = around(
            {"m": 16, "n": _tile(op, card), "warps": 4, "stages": stages, "waves": waves},
            {"n": 32, "warps": 2, "waves": 4},
            {"n": 32, "waves": 4},
        )
        direct = around(
            {"warps": 2, "waves": 4}, {"warps": 4, "waves": 2}, {"warps": 4, "waves": 1}
        )
    return [*direct, tiled[0]] if decode.suits(op, kv) else tiled


def _verifying(op: ops.Attention, pairs: int, kv: KvType, card: Card) -> Configs:
    """One tile holds all of a KV head's queries where it can, so that a page is decoded once."""
    prefetch = {"prefetch": int(kv != "f16")}  # Triton pipelines only plain float16 loads
    if op.head_dim > 256:
        return around({**_broad(min(pairs, 64), card), **prefetch}, {"prefetch": 0}, {"waves": 1})
    stages = 2 if card.roomy else 1
    m = 16 if pairs <= 16 else 64
    default = {"m": m, "n": _tile(op, card), "warps": 4, "stages": stages, "waves": 2, **prefetch}
    if pairs > 64 and card.roomy:
        return around(default | {"m": 128, "warps": 8, "waves": 1}, default, {"prefetch": 0})
    return around(default, {"n": 32}, {"waves": 4}, {"prefetch": 0})


def _prefilling(op: ops.Attention, expands: bool, card: Card) -> Configs:
    if op.head_dim > 256:
        tiled = around(_broad(128, card), _broad(64 if card.roomy else 16, card))
        expanded = around({**tiled[0], "stages": 2, "window_kib": _EXPANDED_KIB})
    elif card.roomy:
        tiled = around({"m": 128, "n": 64, "warps": 8, "stages": 3, "waves": 1}, {"stages": 2})
        expanded = around(
            {"m": 128, "n": 64, "warps": 8, "stages": 2, "window_kib": _EXPANDED_KIB},
            {"n": 32, "stages": 4},
            {"m": 64, "n": 32, "warps": 4},
        )
    else:
        default = {"m": 64, "n": _tile(op, card), "warps": 4, "stages": 1, "waves": 2}
        return around(default, {"stages": 2})
    return [*expanded, tiled[0]] if expands and card.roomy else tiled


def _tile(op: ops.Attention, card: Card) -> int:
    return 32 if op.head_dim > 128 and not card.roomy else 64


def _broad(pairs: int, card: Card) -> dict[str, int]:
    """The largest tile that a head of 512 leaves room for, if there are queries to fill it."""
    if pairs <= 16:
        return {"m": 16, "n": 32, "warps": 4, "stages": 1, "waves": 2}
    if pairs <= 32 or not card.roomy:
        return {"m": 32, "n": 32, "warps": 8, "stages": 1, "waves": 1}
    m = 64 if pairs <= 64 else 128
    return {"m": m, "n": 32, "warps": m // 16, "stages": 1, "waves": 128 // m, "columns": 256}
