"""Explains a cache miss, by comparing a prompt with its sender's recent ones.

Those are the ones of the same model, cache salt, person and agent. A session's name plays no part
in finding them, since it changes with the very timestamp that is to be found.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from mag.engine.cache.radix_tree import Node
from mag.engine.cache.units import Tokens, common_length
from mag.engine.reporting import divergence
from mag.engine.request import PromptOutline
from mag.engine.scheduling.sequence import CacheMiss, Sequence

MOST_PROMPTS, MOST_TOKENS = 512, 4 << 20  # that are remembered, in all
_MOST_OF_ONE = 64  # prompts of one sender
_SLIGHT = 32  # tokens whose loss needs no explaining


class _Loss(NamedTuple):
    """Positions that have left the cache."""

    positions: range
    cause: str
    when: float | None  # monotonic seconds


@dataclass(eq=False)
class _Earlier:
    """A request that has left something in the cache."""

    sender: Hashable
    model: str
    session: str
    keys: Tokens  # prompt and reply
    header: int  # where its reply's header begins. The next turn may differ from there on
    outline: PromptOutline | None
    left: int  # tokens that it left in the cache
    node: Node | None  # their end, while the model stays loaded
    losses: tuple[_Loss, ...] = ()  # once it has been unloaded

    def loss_at(self, position: int) -> _Loss | None:
        losses = _losses(self.node) if self.node else self.losses
        return next((loss for loss in losses if position in loss.positions), None)


class MissExplainer:
    """Remembers recent prompts as tokens, within a bound. It lives on the engine's thread."""

    def __init__(self) -> None:
        self._earlier: list[_Earlier] = []  # oldest first
        self._loaded: Collection[str] = ()

    def explain(self, seq: Sequence) -> CacheMiss | None:
        """Of a sequence that has just been admitted. `None` if the cache gave all that it could."""
        request = seq.request
        if not request.reuse_prefix:
            return CacheMiss("off", "the request turned the cache off")
        if request.prompt_logprobs is not None:
            return CacheMiss("off", "a prompt that is scored is always computed")
        alike = self._compared(_sender(seq), seq.prompt_keys)
        if not (alike and _has_predecessor(seq, [earlier for earlier, _ in alike])):
            return _without_predecessor(seq)
        nearest, common = max(reversed(alike), key=lambda pair: pair[1])
        known = seq.prefill.overlap
        holder = next((e for e, shared in reversed(alike) if min(shared, e.left) > known), nearest)
        found = [_difference(seq, nearest, common), _absence(seq, holder, common), _no_state(seq)]
        if not (misses := [each for each in found if each]):
            return None
        cause = max(misses, key=lambda pair: pair[0])[1].cause
        return CacheMiss(cause, "; ".join(miss.words for _, miss in misses), misses[0][1].token)

    def remember(self, seq: Sequence) -> None:
        """Of a sequence that has just ended. It replaces the turns that it goes on from."""
        request, node = seq.request, seq.node
        if not (request.reuse_prefix and node and node.end and not node.withdrawn):
            return
        sender, keys = _sender(seq), seq.keys[: seq.num_tokens].copy()
        header = request.message_starts[-1] if request.message_starts else seq.prompt_tokens
        for earlier, shared in self._compared(sender, keys[: node.end]):
            if shared >= earlier.header:
                self._earlier.remove(earlier)
        self._earlier.append(
            _Earlier(
                sender, seq.model.id, request.session, keys, header, request.outline, node.end, node
            )
        )
        self._trim(sender)

    def follow(self, loaded: Collection[str]) -> None:
        """Note which models have been unloaded. One node would keep such a model's whole tree."""
        if any(model not in loaded for model in self._loaded):
            for earlier in self._earlier:
                if earlier.node and earlier.model not in loaded:
                    rest = _Loss(range(earlier.left), "unloaded", time.monotonic())
                    earlier.losses, earlier.node = (*_losses(earlier.node), rest), None
        self._loaded = loaded

    def _compared(self, sender: Hashable, keys: Tokens) -> list[tuple[_Earlier, int]]:
        return [(e, common_length(e.keys, keys)) for e in self._earlier if e.sender == sender]

    def _trim(self, sender: Hashable) -> None:
        """The sender that holds the most gives way, so that a flood costs nobody else theirs."""
        if len(own := [e for e in self._earlier if e.sender == sender]) > _MOST_OF_ONE:
            self._earlier.remove(own[0])
        while True:
            too_many = len(self._earlier) > MOST_PROMPTS
            if not too_many and sum(len(e.keys) for e in self._earlier) <= MOST_TOKENS:
                return
            held = Counter[Hashable]()
            for earlier in self._earlier:
                held[earlier.sender] += 1 if too_many else len(earlier.keys)
            self._earlier.remove(max(self._earlier, key=lambda e: held[e.sender]))


def _sender(seq: Sequence) -> Hashable:
    """Two models may have the same files, and one model's files may change."""
    request, model = seq.request, seq.model
    return model.id, model.checkpoint.identity, request.cache_salt, request.person, request.agent


def _has_predecessor(seq: Sequence, earlier: list[_Earlier]) -> bool:
    """False for a later turn of a conversation that none of these is a part of.

    It would differ from each of them, and that would not be why it missed.
    """
    outline = seq.request.outline
    if not (outline and outline.has_replies):
        return True
    messages = {message for message in outline.messages if message.role != "assistant"}
    return any(
        each.session == seq.request.session
        or (each.outline and not messages.isdisjoint(each.outline.messages))
        for each in earlier
    )


def _without_predecessor(seq: Sequence) -> CacheMiss | None:
    """The cache may have it all the same, from the disk or from another agent."""
    outline, cached = seq.request.outline, seq.output.cached_tokens or 0
    if 2 * cached >= seq.prompt_tokens:
        return None
    if outline and not outline.has_replies:
        return CacheMiss("first_turn", "first turn")
    return CacheMiss("unknown", "no earlier turn of it is known")


def _difference(seq: Sequence, nearest: _Earlier, common: int) -> tuple[int, CacheMiss] | None:
    """Like the two below, it gives the tokens that this cause has cost, and its words."""
    request, ahead = seq.request, seq.prefill.overlap - common
    starts = request.message_starts
    lost = min(len(nearest.keys), seq.prompt_tokens) - common
    at_the_end = common >= min(nearest.header, starts[-1] if starts else seq.prompt_tokens)
    if lost <= 0 or (at_the_end and lost < _SLIGHT):
        return None
    if ahead >= _SLIGHT or (ahead > 0 and divergence.in_reply(request, nearest.outline, common)):
        return None  # the cache had a closer one, such as the turn as the template rewrites it
    place = divergence.place(request, nearest.outline, common)
    words = f"differs at token {common:,}" + (f", {place}" if place else "")
    if place == divergence.FIRST_QUESTION and request.outline and not request.outline.has_replies:
        return lost, CacheMiss("first_turn", f"first turn; {words}", common)
    return lost, CacheMiss("differs", words, common)


def _absence(seq: Sequence, holder: _Earlier, common: int) -> tuple[int, CacheMiss] | None:
    known = seq.prefill.overlap
    if not _matters(seq, lost := min(common, seq.prompt_tokens - 1) - known):
        return None
    if known >= holder.left:
        return lost, CacheMiss("cut_off", "the turn before was cut off before it was cached")
    if not (loss := holder.loss_at(known)):
        return None
    words = {
        "evicted": "evicted",
        "unloaded": "the model was unloaded",
        "disk": "its copy on disk could not be written or read",
    }[loss.cause]
    when = "" if loss.when is None else f" {_ago(time.monotonic() - loss.when)}"
    return lost, CacheMiss(loss.cause, words + when)


def _no_state(seq: Sequence) -> tuple[int, CacheMiss] | None:
    known = seq.prefill.overlap
    if not _matters(seq, lost := known - (seq.output.cached_tokens or 0)):
        return None
    return lost, CacheMiss("no_snapshot", f"no state snapshot at token {known:,}")


def _matters(seq: Sequence, lost: int) -> bool:
    return lost >= min(_SLIGHT, seq.prompt_tokens / 2)


def _losses(end: Node) -> tuple[_Loss, ...]:
    losses = []
    for node in end.upward():
        kv, positions = node.kv, range(node.start, node.end)
        if kv:
            continue
        if kv.entry and kv.entry.evicted is None:
            losses.append(_Loss(positions, "disk", None))
        else:
            moments = filter(None, (kv.dropped, kv.entry.evicted if kv.entry else None))
            losses.append(_Loss(positions, "evicted", max(moments, default=None)))
    return tuple(losses)


def _ago(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
    unit, size = next((pair for pair in units if seconds >= 2 * pair[1]), ("", 0))
    return f"{int(seconds // size)} {unit}s ago" if unit else "a moment ago"
