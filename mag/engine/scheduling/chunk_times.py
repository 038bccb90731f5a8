"""How long a prefill chunk will take, from those that have run."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low

_KEPT = 3  # measurements of a bucket. A stall makes one too long, and may make the next too short
_FIXED_SHARE = 0.5  # of a chunk's time, supposed not to grow with its size until two are measured


class ChunkTimes:
    """Much of a small chunk's time is fixed, so its rate says little about a large one's."""

    def __init__(self, buckets: Sequence[int], doubling_depth: float) -> None:
        """A token at `doubling_depth` is expected to take twice as long as one at the start."""
        self._buckets, self._doubling_depth = buckets, doubling_depth
        # Of a full chunk at the start of a prompt, by bucket. The latest to run comes last.
        self._seconds: dict[int, list[float]] = {}

    @property
    def known(self) -> bool:
        return bool(self._seconds)

    def record(self, count: int, depth: int, seconds: float) -> None:
        bucket = self._bucket(count)
        if 2 * count > bucket:  # a nearly empty chunk says little about a full one
            full = seconds * bucket / count / self._slowing(depth)
            self._seconds[bucket] = [*self._seconds.pop(bucket, ()), full][-_KEPT:]

    def of(self, count: int, depth: int) -> float:
        """Seconds. Something must be `known`."""
        bucket = self._bucket(count)
        return self._full(bucket) * count / bucket * self._slowing(depth)

    def _full(self, bucket: int) -> float:
        usual = {size: median_low(times) for size, times in self._seconds.items()}
        sizes = list(usual)
        since = sizes[sizes.index(bucket) :] if bucket in usual else sizes
        # A larger chunk is never slower by the token, which corrects an outdated measurement.
        bounds = [usual[size] * bucket / size for size in since if size <= bucket]
        usual.pop(bucket, None)
        if usual and len(self._seconds.get(bucket, ())) < 2:  # a first one may have been cold
            bounds.append(_estimate(bucket, usual))
        return min(bounds)

    def _slowing(self, depth: int) -> float:
        return 1 + depth / self._doubling_depth

    def _bucket(self, count: int) -> int:
        return next(n for n in self._buckets if n >= count)


def _estimate(size: int, measured: dict[int, float]) -> float:
    """On the line through the two nearest sizes, which lie on either side if there are such."""
    below, above = sorted(n for n in measured if n < size), sorted(n for n in measured if n > size)
    if not below:
        return measured[above[0]] * size / above[0]
    near = below[-1]
    if far := next(iter(above or below[-2:-1]), None):
        slope = (measured[far] - measured[near]) / (far - near)
        if slope > 0:
            return measured[near] + slope * (size - near)
    return measured[near] * (_FIXED_SHARE + (1 - _FIXED_SHARE) * size / near)
