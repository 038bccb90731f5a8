"""A step of a model with LoRA adapters. It costs nothing more unless a session in it has one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from mag.kernels.runtime.step import DeviceStep, Masks, Row, SampledTokens


class AdapterStep(DeviceStep):
    """One size of step in two forms: with the adapters' products, and without."""

    def __init__(self, plain: DeviceStep, adapted: DeviceStep, slots: Collection[int]) -> None:
        """`slots` are those whose sessions have an adapter, as they change."""
        self._plain, self._adapted, self._slots = plain, adapted, slots
        self._latest = plain

    def compile(self) -> list[Future[Any]]:
        return [*self._plain.compile(), *self._adapted.compile()]

    def build(self) -> None:
        self._plain.build()
        self._adapted.build()

    def forward(self, rows: Sequence[Row]) -> None:
        wanted = any(row.slot in self._slots for row in rows)
        self._latest = self._adapted if wanted else self._plain
        self._latest.forward(rows)

    def sample(self, masks: Masks | None) -> SampledTokens:
        return self._latest.sample(masks)

    def results(self) -> Sequence[torch.Tensor]:
        return self._latest.results()
