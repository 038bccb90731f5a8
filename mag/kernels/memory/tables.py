"""The tables of `control.py` as tensors, and the host's writes to them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from mag.kernels.ir.control import (
    FIRST_SLOTS,
    MAX_STOPS,
    MIXED_CHUNKS,
    PAGE_TOKENS,
    ROW_FIELDS,
    SESSION_FIELDS,
    VERIFY_ROWS,
    VERIFY_TOKENS,
    WHOLE_IMAGE_TOKENS,
    Sampling,
    SessionField,
)
from mag.kernels.memory.pool import Arena, Pool


class Tables:
    """The tables of `control.py`, on one device."""

    def __init__(
        self,
        zeros: Callable[[Sequence[int], torch.dtype], torch.Tensor],
        slots: int,
        rows: int,
        context: int,
        vocabulary: int,
        arena: Callable[[int], Arena] | None = None,
    ) -> None:
        """With `arena`, the penalty rows past `FIRST_SLOTS` take no memory until they are held."""

        def table(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return zeros(shape, dtype)

        self.plan = table(slots + MIXED_CHUNKS + 2, ROW_FIELDS)
        self.tokens = table(max(rows, slots * VERIFY_TOKENS, WHOLE_IMAGE_TOKENS))
        self.batch = table(*self.plan.shape)
        self.sessions = table(slots, SESSION_FIELDS)
        self.pages = table(slots, -(-context // (16 * PAGE_TOKENS)) * 16)  # rows stay aligned
        self._pools: list[Pool] = []
        if arena and vocabulary and slots > FIRST_SLOTS:
            self._pools = [Pool(arena(4 * slots * vocabulary), 4 * vocabulary, slots) for _ in "ab"]
            seen, bias = (pool.view(0, slots).view(slots, -1) for pool in self._pools)
            self.seen, self.bias = seen.view(torch.int32), bias.view(torch.float32)
            self.hold(FIRST_SLOTS)
        else:
            self.seen = table(slots, vocabulary)
            self.bias = table(slots, vocabulary, dtype=torch.float32)
        self.sampled = table(max(slots, VERIFY_ROWS) + MIXED_CHUNKS)
        self.masks = table(len(self.sampled), -(-vocabulary // 32))
        self.adapted: set[int] = set()  # the slots whose sessions have a LoRA adapter
        self.mirrors: list[Tables] = []  # on other stages, which need `pages` and SHIFT too
        self.numbers: Callable[[Sequence[int]], Sequence[int]] = list  # the pool's, for its pages

    @property
    def nbytes(self) -> int:
        whole = sum(table.nbytes for table in vars(self).values() if torch.is_tensor(table))
        return whole - sum(p.capacity * p.item_bytes - p.backed_bytes for p in self._pools)

    def from_row(self, row: int, sample: int) -> Tables:
        """The same tables, as a segment of a step sees them."""
        own = copy.copy(self)
        own.plan, own.batch = self.plan[row:], self.batch[row:]
        own.masks, own.sampled = self.masks[sample:], self.sampled[sample:]
        return own

    def for_another_step(self) -> Tables:
        """The same sessions, with rows of its own."""
        own = copy.copy(self)
        own.plan, own.tokens, own.batch = map(
            torch.zeros_like, (self.plan, self.tokens, self.batch)
        )
        return own

    def hold(self, slots: int) -> None:
        """Put memory behind the first so many slots' rows, or raise `OutOfMemoryError`."""
        for pool in self._pools:
            pool.hold(range(slots))

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def open(
        self,
        slot: int,
        length: int,
        sampling: Sampling,
        *,
        limit: int = 2**31 - 1,
        stops: Collection[int] = (),
        prompt: Sequence[int] = (),
        reply: Sequence[int] = (),
        adapter: int = 0,
    ) -> None:
        """Start a session that has `length` tokens in KV. `prompt` and `reply` feed penalties."""
        if len(stops) > MAX_STOPS:
            raise ValueError(f"a session takes at most {MAX_STOPS} stop tokens")
        vocabulary = self.seen.shape[1]
        row = np.zeros(SESSION_FIELDS, np.int32)
        row[SessionField.LENGTH] = length
        row[SessionField.LIMIT] = limit
        row[SessionField.SEED_LOW : SessionField.SEED_HIGH + 1].view("<u8")[0] = (
            sampling.seed % 2**64
        )
        row[SessionField.TOP_K] = sampling.top_k if sampling.top_k < vocabulary else 0
        row[SessionField.ADJUSTED] = sampling.adjusts
        row[SessionField.TEMPERATURE : SessionField.FREQUENCY + 1].view(np.float32)[:] = (
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        row[SessionField.ADAPTER] = adapter
        (self.adapted.add if adapter else self.adapted.discard)(slot)
        row[SessionField.STOPS :] = [*stops, *[-1] * (MAX_STOPS - len(stops))]
        for tables in (self, *self.mirrors):
            upload(tables.sessions[slot], row)
        if sampling.adjusts:
            self.hold(slot + 1)
            seen = 2 * np.bincount(np.asarray(reply, np.int64), minlength=vocabulary)
            seen[np.asarray(prompt, np.int64)] |= 1
            bias = np.zeros(vocabulary, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            upload(self.seen[slot], seen.astype(np.int32))
            upload(self.bias[slot], bias)

    def set_shift(self, slot: int, shift: int) -> None:
        """For the steps that are queued from now on."""
        field = slice(SessionField.SHIFT, SessionField.SHIFT + 1)
        for tables in (self, *self.mirrors):
            upload(tables.sessions[slot, field], np.array([shift], np.int32))

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """Say which held pool pages have the session's pages from number `first` on."""
        for tables in (self, *self.mirrors):
            numbers = np.asarray(tables.numbers(pages), np.int32)
            upload(tables.pages[slot, first : first + len(pages)], numbers)


def upload(target: torch.Tensor, source: npt.NDArray[Any]) -> None:
    """Write in order with queued steps, without waiting for them."""
    staged = torch.from_numpy(source)
    target.copy_(staged.pin_memory() if target.is_cuda else staged, non_blocking=True)
