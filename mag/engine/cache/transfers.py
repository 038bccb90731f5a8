"""Transfers run in the background, and their books are closed on the engine's thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from mag.kernels.runtime.backend import Backend

T = TypeVar("T")


class Transfers:
    """A queue each to RAM, to disk and back, so that a restore waits only for what it needs.

    Work begins after the steps that were queued before it.
    """

    def __init__(self, backend: Backend, wake: Callable[[], None]) -> None:
        self._backend, self._wake = backend, wake
        self._offloads = ThreadPoolExecutor(1, thread_name_prefix="mag-offload")
        self._restores = ThreadPoolExecutor(1, thread_name_prefix="mag-restore")
        self._writes = ThreadPoolExecutor(1, thread_name_prefix="mag-save")
        self._last_offload: list[Future[Any]] = []
        self._from_device: set[Future[Any]] = set()  # those that keep its memory from being freed
        self._pending: dict[Future[Any], Callable[[Any], None]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    @property
    def reading_device(self) -> bool:
        return bool(self._from_device)

    def offload(self, work: Callable[[], T], done: Callable[[T], None]) -> Future[T]:
        future = self._submit(self._offloads, work, done, ())
        self._last_offload = [future]
        self._from_device.add(future)
        return future

    def restore(
        self, work: Callable[[], T], done: Callable[[T], None], after: Sequence[Future[Any]]
    ) -> None:
        self._submit(self._restores, work, done, after)

    def write(
        self, work: Callable[[], T], done: Callable[[T], None], *, from_device: bool = False
    ) -> Future[T]:
        """It comes after the offloads so far, whose copies it may read."""
        future = self._submit(self._writes, work, done, self._last_offload)
        if from_device:
            self._from_device.add(future)
        return future

    def poll(self) -> bool:
        """Call `done` for the work that has ended, and say whether there was any.

        Work that failed raises every time: the first caller may be another model, short of room.
        """
        ended = [future for future in self._pending if future.done()]
        for future in ended:
            result = future.result()
            self._from_device.discard(future)
            self._pending.pop(future)(result)
        return bool(ended)

    def wait_for_one(self) -> bool:
        """False if there was nothing to wait for."""
        wait(self._pending, return_when=FIRST_COMPLETED)
        return self.poll()

    def close(self) -> None:
        """Work that has not begun is dropped."""
        for queue in (self._writes, self._restores, self._offloads):
            queue.shutdown(cancel_futures=True)
        self._pending.clear()
        self._from_device.clear()

    def _submit(
        self,
        queue: ThreadPoolExecutor,
        work: Callable[[], T],
        done: Callable[[T], None],
        after: Sequence[Future[Any]],
    ) -> Future[T]:
        fence, wake = self._backend.fence(), self._wake

        def run() -> T:
            fence.wait()
            for earlier in after:
                earlier.result()
            return work()

        future = queue.submit(run)
        self._pending[future] = done
        future.add_done_callback(lambda _: wake())
        return future


def beside_steps(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Lets a copy go ahead of queued steps, once a fence has shown that they are not in its way."""
    if not tensor.is_cuda:
        return contextlib.nullcontext()
    torch.cuda.set_device(tensor.device)  # or a new thread would open a context on GPU 0
    # Streams come from a pool for each priority, and graphs are captured on one of the usual.
    stream = torch.cuda.Stream(tensor.device, priority=-1)
    return torch.cuda.stream(stream)
