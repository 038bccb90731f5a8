"""Bulk copies between host memory and a device, through a few pinned buffers."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from queue import SimpleQueue

import numpy as np
import numpy.typing as npt
import torch

from mag.hardware import usable_threads

Bytes = npt.NDArray[np.uint8]
_PIECE, _MOVERS = 8 << 20, 8  # with smaller pieces or more threads, the GIL bounds a copy


def in_ram(tensor: torch.Tensor) -> bool:
    """Whether the host can use its memory as it is. A backend may have its own kind of tensor."""
    return type(tensor) is torch.Tensor and tensor.is_cpu


def to_device(source: Bytes, device: torch.device) -> torch.Tensor:
    """A copy of `source`."""
    if device.type == "cpu" or source.nbytes < _PIECE:
        return torch.from_numpy(np.array(source, order="C")).to(device)
    target = torch.empty(source.shape, dtype=torch.uint8, device=device)
    write(target.view(-1), np.ascontiguousarray(source).reshape(-1))
    return target


def write(target: torch.Tensor, source: Bytes) -> None:
    """Copy flat bytes to a device, after the work queued there. Returns when they have arrived."""
    if target.is_cuda:
        _exchange(target, source, to_host=False)
    elif in_ram(target):
        target.numpy()[:] = source
    else:
        target.copy_(torch.from_numpy(source))


def filling(
    size: int, device: torch.device, produce: Callable[[int, Bytes], None]
) -> Callable[[], torch.Tensor]:
    """Starts on new bytes for a device, and returns the call that waits for them.

    For a GPU, other threads have `produce(offset, buffer)` put them straight into pinned memory.
    The call returns while the GPU still works on those of the call before, but on no earlier ones.
    """

    def on_host() -> torch.Tensor:
        target = torch.empty(size, dtype=torch.uint8, device=device)
        produce(0, target.numpy())
        return target

    def move(start: int, there: torch.Tensor, buffer: torch.Tensor) -> None:
        produce(start, buffer.numpy())
        there.copy_(buffer)

    def arrived() -> torch.Tensor:
        _await(moves)
        working, earlier = torch.cuda.current_stream(device), _mark(device)
        earlier.synchronize()
        earlier.record(working)
        target.record_stream(working)
        return target

    if device.type != "cuda":
        return on_host
    with torch.cuda.stream(_stream(device)):  # whose pool has no memory that queued work uses
        target = torch.empty(size, dtype=torch.uint8, device=device)
    moves = _in_pieces(target, move)
    return arrived


def read(source: torch.Tensor, target: Bytes) -> None:
    """Copy flat bytes from a device, after the work queued there."""
    if source.is_cuda:
        _exchange(source, target, to_host=True)
    else:
        target[:] = source.cpu().numpy()


def together(device: torch.device) -> AbstractContextManager[object]:
    """The copies in this block wait once for queued work, and not for what is queued meanwhile."""
    if device.type != "cuda":
        return nullcontext()
    torch.cuda.set_device(device)  # or a new thread would open a context on GPU 0
    torch.cuda.current_stream(device).synchronize()
    return torch.cuda.stream(_stream(device))


def _exchange(device: torch.Tensor, host: Bytes, *, to_host: bool) -> None:
    def move(start: int, there: torch.Tensor, buffer: torch.Tensor) -> None:
        here = host[start : start + _PIECE]
        if to_host:
            buffer.copy_(there)
            np.copyto(here, buffer.numpy())
        else:
            np.copyto(buffer.numpy(), here)
            there.copy_(buffer)

    torch.cuda.current_stream(device.device).synchronize()
    _await(_in_pieces(device, move))


def _in_pieces(
    device: torch.Tensor, move: Callable[[int, torch.Tensor, torch.Tensor], None]
) -> list[Future[None]]:
    """One thread cannot fault pages in and copy them as fast as the link moves them."""

    def piece(start: int, there: torch.Tensor) -> None:
        buffer = buffers.get()
        try:
            torch.cuda.set_stream(stream)
            move(start, there, buffer if len(there) == _PIECE else buffer[: len(there)])
        finally:
            buffers.put(buffer)

    with torch.cuda.device(device.device):
        buffers, stream = _buffers(), _stream(device.device)
    pieces = zip(range(0, len(device), _PIECE), device.split(_PIECE), strict=False)
    return [_movers().submit(piece, start, there) for start, there in pieces]


def _await(moves: list[Future[None]]) -> None:
    wait(moves)  # also after a failure: none may go on writing to memory that is then reused
    for done in moves:
        done.result()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _mark(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.Event()


def _mover_count() -> int:
    return min(_MOVERS, usable_threads())


@cache
def _movers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_mover_count(), thread_name_prefix="mag-copy")


@cache
def _buffers() -> SimpleQueue[torch.Tensor]:
    """One for each mover, all taken at the first copy, so that no later one holds more."""
    buffers: SimpleQueue[torch.Tensor] = SimpleQueue()
    for _ in range(_mover_count()):
        buffers.put(torch.empty(_PIECE, dtype=torch.uint8, pin_memory=True))
    return buffers
