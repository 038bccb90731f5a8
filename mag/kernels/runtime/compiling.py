"""Compiling off the caller's thread. A compiler's process imports this, so it needs no torch."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

K = TypeVar("K")


def submit_once(
    threads: Executor, futures: dict[K, Future[Any]], work: Callable[[K], Any], kernel: K
) -> Future[Any]:
    """One that was cancelled is tried again. So is a failed one: memory may have been short."""
    known = futures.get(kernel)
    if not known or known.cancelled() or (known.done() and known.exception()):
        known = futures[kernel] = threads.submit(work, kernel)
    return known
