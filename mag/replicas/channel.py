"""Pickled messages over a pair of pipes, between a process and its own child.

No other process can reach them, so there is no port to guard and no secret to keep.
"""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import IO, Any

from mag.errors import MagError

log = logging.getLogger(__name__)

_END = object()


class Channel:
    """Any thread may send, and never waits. One thread receives."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], pause: float = 0.0) -> None:
        """For `pause` seconds after a write, messages pile up, and wake no thread."""
        self._incoming, self._outgoing, self._pause = incoming, outgoing, pause
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="mag-channel", daemon=True)
        self._writer.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def close(self, wait: float = 0.0) -> None:
        """The other end gets what was sent so far, and then the end."""
        self._outbox.put(_END)
        self._writer.join(wait)

    def __iter__(self) -> Iterator[Any]:
        """Until the other end closes or dies, which may be in the middle of a message."""
        with self._incoming, contextlib.suppress(EOFError, pickle.UnpicklingError, OSError):
            while True:
                yield from pickle.load(self._incoming)

    def _write(self) -> None:
        try:
            with contextlib.suppress(OSError), self._outgoing:  # the other end has gone
                while True:
                    batch = [self._outbox.get()]
                    batch += [self._outbox.get() for _ in range(self._outbox.qsize())]
                    end = next((at for at, each in enumerate(batch) if each is _END), None)
                    self._outgoing.write(_pickled(batch[:end]))
                    self._outgoing.flush()
                    if end is not None:
                        return
                    time.sleep(self._pause)
        except Exception:  # the pipe is closed by now, so nobody waits for the message
            log.exception("a message between replicas could not be sent")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """An error's `args` need not be those of its constructor."""
        if isinstance(value, MagError):
            return _error, (type(value), value.args), vars(value)
        return NotImplemented


def _error(kind: type[MagError], args: tuple[object, ...]) -> MagError:
    return kind.__new__(kind, *args)


def _pickled(batch: list[object]) -> bytes:
    content = io.BytesIO()
    _Pickler(content, pickle.HIGHEST_PROTOCOL).dump(batch)
    return content.getvalue()
