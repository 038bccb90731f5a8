"""Lays a step's ops out over stages, with the copies that carry values from one to the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.mixed import StepShape
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.backend import Where
from mag.kernels.runtime.launches.stage import ReceiveValue, SendValue, Stage
from mag.kernels.runtime.step import Program


def stages_of(steps: Sequence[ops.Op], where: Where) -> list[int]:
    """An op runs where its KV cache or its matrices are, and else where the op before it ran."""
    numbers = [0]
    for op in steps:
        owned = chain(map(where.get, op.find(ops.KVCache)), map(where.get, op.find(Weight)))
        stays = 0 if op.on_main_device else numbers[-1]
        numbers.append(next((number for number in owned if number is not None), stays))
    return numbers[1:]


class Pipeline:
    """A step, lowered. Stage 0 opens and closes it, and keeps the values that are asked for.

    It makes one program, or with a `Sample` two, of which the second begins there. Each op of
    `cuts` begins one too. A program is one replay for each stretch that a device runs by itself.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        where: Where,
        steps: Sequence[ops.Op],
        shape: StepShape,
        kept: Sequence[ops.Value],
        outline: bool = False,
        given: Sequence[ops.Value] = (),
        cuts: Collection[ops.Op] = (),
    ) -> None:
        """The host writes the `given` values on stage 0."""
        self._stages, self._shape = stages, shape
        placed = list(_with_crossings(steps, stages_of(steps, where), given))
        cut = next((i for i, (_, op) in enumerate(placed) if type(op) is ops.Sample), len(placed))
        lowered = [
            stage.lower(
                [op for at, op in placed if at == number],
                shape,
                () if number else [*kept, *given],
                verify_ops=sum(at == number for at, _ in placed[: cut + 1]),
                outline=outline,
            )
            for number, stage in enumerate(stages)
        ]
        self._scratch = [scratch for _, scratch in lowered]
        launches = [iter(each) for each, _ in lowered]
        self._parts: list[list[tuple[int, Any]]] = [[]]  # as `joined` takes them
        sender, informed = 0, {0}
        for i, (number, op) in enumerate(placed):
            self._parts += [[]] * (i == cut or op in cuts)
            part = self._parts[-1]
            if number not in informed:
                informed.add(number)
                part.append((number, _copy(stages[0].tables.batch, stages[number].tables.batch)))
            part += [(number, item) for item in next(launches[number])]
            if isinstance(op, SendValue):
                sender = number
            elif isinstance(op, ReceiveValue):
                part.append((number, _copy(self.view(op.out, sender), self.view(op.out, number))))
            elif isinstance(op, ops.PrepareBatch | ops.Sample):
                informed = {0}

    def view(self, value: ops.Value, number: int = 0) -> torch.Tensor:
        return self._stages[number].view(self._scratch[number].addresses[value], value, self._shape)

    def compile(self) -> list[Future[Any]]:
        items = [item for part in self._parts for item in part if not callable(item[1])]
        return [
            future
            for number, stage in enumerate(self._stages)
            for future in stage.backend.compile(launch for at, launch in items if at == number)
        ]

    def programs(self) -> list[Program]:
        for stage, scratch in zip(self._stages, self._scratch, strict=True):
            stage.scratch.reserve(scratch.size)
        self.compile()
        return [joined(self._stages, part) for part in self._parts]


def joined(stages: Sequence[Stage], launches: Iterable[tuple[int, Any]]) -> Program:
    """Of launches with their stages' numbers. A plain function among them is a call on the host."""
    programs: list[Program] = []
    for number, group in groupby(launches, lambda pair: None if callable(pair[1]) else pair[0]):
        items = [item for _, item in group]
        programs += items if number is None else [stages[number].backend.program(items)]

    def run() -> None:
        for program in programs:
            program()

    return programs[0] if len(programs) == 1 else run


def _with_crossings(
    steps: Sequence[ops.Op], numbers: Sequence[int], given: Sequence[ops.Value]
) -> Iterator[tuple[int, ops.Op]]:
    holders = {value: [0] for value in given}
    for number, op in zip(numbers, steps, strict=True):
        for value in op.inputs:
            if number not in holders.setdefault(value, [number]):
                yield from ((holders[value][0], SendValue(value)), (number, ReceiveValue(value)))
                holders[value].append(number)
        holders |= {value: [number] for value in op.outputs}
        yield number, op


def _copy(source: torch.Tensor, target: torch.Tensor) -> Callable[[], object]:
    """In order with the work queued on both devices."""
    return partial(target.copy_, source)
