"""The monotonic clock, by which the engine times steps of a few milliseconds."""

import sys
import time


def sharpen_monotonic() -> None:
    """Before Python 3.13, Windows' ticks every 16 ms. It gets the counter that 3.13 uses."""
    if sys.platform == "win32" and sys.version_info < (3, 13):
        offset = time.monotonic() - time.perf_counter()  # deadlines that are set stay right
        time.monotonic = lambda: time.perf_counter() + offset
