"""An H100 with the reference file, for the real engine to run on. Only its clock and books move.

The sizes and the steps' times are those of docs/measurements.md. Nothing waits for real time, so a
run is repeatable, and shows when the engine would leave the card with nothing to do.
"""

import time
from collections import Counter, deque
from concurrent.futures import Future

import torch

from mag.engine import core
from mag.engine.cache import budget, tiers, transfers
from mag.engine.cache.disk_store import DiskStore
from mag.kernels.backends import select
from mag.kernels.ir.control import NOTHING
from mag.kernels.memory.pool import Pool
from mag.kernels.runtime.backend import Backend, GraphRuntime
from mag.kernels.runtime.step import DeviceStep, Fence, SampledTokens

MIB, GIB = 1 << 20, 1 << 30
PAGE_BYTES, STATE_BYTES = 720 << 10, 64 * MIB
HOST_BYTES = 126 * GIB
_QUEUE_SECONDS = 3e-4  # for the host to queue a step
_MAP_SECONDS = 7e-5  # to back a granule, or to give it back
_TOKEN = 40


class _Mark(Fence):
    def __init__(self, gpu):
        self._gpu, self._at = gpu, gpu.free_at

    def passed(self):
        return self._at <= self._gpu.now

    def wait(self):
        self._gpu.wait_until(self._at)


class _Job(Future):
    def __init__(self, gpu, result):
        super().__init__()
        self._gpu, self.end = gpu, gpu.now
        self.set_result(result)

    def done(self):
        return self.end <= self._gpu.now

    def result(self):
        self._gpu.wait_until(self.end)
        return super().result()


class _Thread:
    """Does its work at once, on a clock of its own."""

    def __init__(self, gpu):
        self._gpu, self.free_at = gpu, 0.0

    def submit(self, work):
        gpu, callers = self._gpu, self._gpu.now
        gpu.wait_until(self.free_at)
        job = _Job(gpu, work())
        self.free_at, gpu.now = gpu.now, callers
        gpu.jobs.append(job)
        return job

    def shutdown(self, cancel_futures):
        pass


class _Arena:
    granule = 2 * MIB

    def __init__(self, gpu, size):
        self._gpu, self.data = gpu, torch.empty(size, dtype=torch.uint8, device="meta")

    def back(self, index):
        self._gpu.now += _MAP_SECONDS
        self._gpu.free -= self.granule

    def release(self, indexes):
        self._gpu.fence().wait()
        self._gpu.now += _MAP_SECONDS * len(indexes)
        self._gpu.free += self.granule * len(indexes)


class _Tables:
    def __init__(self):
        self.depths = {}

    def open(self, slot, length, *_, **__):
        self.depths[slot] = length

    def map_pages(self, *_):
        pass

    def hold(self, slots):
        pass


class _Step(DeviceStep):
    def __init__(self, gpu, tables, shape):
        self._gpu, self._depths, self._shape = gpu, tables.depths, shape

    def compile(self):
        return []

    def build(self):
        pass

    def forward(self, rows):
        self._sampled = [_TOKEN if row.tokens and row.sample else NOTHING for row in rows]
        rows = [row for row in rows if row.tokens]
        decoding = [self._depths[row.slot] for row in rows if len(row.tokens) == 1]
        seconds = 1.4e-3 + 2.2e-4 * len(decoding) + 3e-9 * sum(decoding)
        if len(decoding) < len(rows):
            seconds += 5e-3 + 1.3e-5 * self._shape.tokens
        for row in rows:
            if len(row.tokens) > 1:
                seconds += 2.5e-10 * len(row.tokens) * self._depths[row.slot]
            self._depths[row.slot] += len(row.tokens)
        self._gpu.run(seconds)

    def sample(self, masks):
        return SampledTokens(self._gpu.fence(), torch.tensor(self._sampled))

    def results(self):
        return []


class _Runtime(GraphRuntime):
    weight_bytes = scratch_bytes = 0

    def __init__(self, gpu, setup, weights):
        self._gpu, self.weights, self.tables, self.configs = gpu, weights, _Tables(), {}
        self.pages, self.states = (
            Pool(_Arena(gpu, size * count), size, count)
            for size, count in ((PAGE_BYTES, setup.pages), (STATE_BYTES, setup.states))
        )

    def load(self, progress, saving):
        pass

    def step(self, plan):
        return _Step(self._gpu, self.tables, plan.shape)

    def probe(self, *_):
        raise AssertionError("nothing is tuned here")

    def close(self):
        self.pages.close()
        self.states.close()


class SimulatedGpu(Backend):
    """Takes the place of the `cpu` device, of the clock, and of the transfers' threads."""

    name = fingerprint = "simulated"
    device, half, slow_builds = torch.device("meta"), torch.float16, True
    session_buckets, token_buckets = (1, 2, 4, 8, 16, 32, 64), (32, 256, 1024, 4096)

    def __init__(self, monkeypatch, free, *, link, disk):
        """`free` bytes are left beside the weights. `link` and `disk` are bytes a second."""
        self.free, self._link, self._disk = free, link, disk
        self.now = self.free_at = time.monotonic()
        self.busy = 0.0  # seconds of steps
        self.moved = Counter()  # bytes, by where they went
        self.jobs, self._files = [], deque()
        for owner, name, value in (
            (time, "monotonic", lambda: self.now),
            (select, "open_backend", lambda *_: self),
            (budget, "memory_limit", lambda: HOST_BYTES),
            (budget, "available_memory", lambda: HOST_BYTES),
            (transfers, "ThreadPoolExecutor", lambda *_, **__: _Thread(self)),
            (transfers, "wait", self._wait_for_one),
            (tiers, "_copy", self._copy),
            (tiers, "_views", lambda *_: []),
            (DiskStore, "write", lambda *arguments: self._write(*arguments[:2])),
            (DiskStore, "read", lambda _, *arguments: self._read(*arguments)),
            (core.EngineCore, "_wait", self._idle(core.EngineCore._wait)),
        ):
            monkeypatch.setattr(owner, name, value)

    def pack(self, weight):
        raise AssertionError("no weights are loaded here")

    def candidates(self, op, shape, kv):
        return [{}]

    def runtime(self, setup, weights):
        return _Runtime(self, setup, weights)

    def free_bytes(self):
        return self.free

    def fence(self):
        return _Mark(self)

    def run(self, seconds):
        self.now += _QUEUE_SECONDS
        self.free_at = max(self.free_at, self.now) + seconds
        self.busy += seconds

    def wait_until(self, moment):
        self.now = max(self.now, moment)

    def _wait_for_one(self, jobs, return_when):
        self.wait_until(min((job.end for job in jobs), default=0))

    def _idle(self, really_wait):
        def wait(engine_core, seconds):
            self.jobs = [job for job in self.jobs if not job.done()]
            if not self.jobs:
                return really_wait(engine_core, seconds)
            self._wait_for_one(self.jobs, None)

        return wait

    def _move(self, where, size, speed):
        self.moved[where] += size
        self.now += size / speed

    def _copy(self, source, items, target, targets):
        where = "device" if isinstance(target._arena, _Arena) else "ram"
        self._move(where, len(items) * source.item_bytes, self._link)

    def _write(self, store, entry):
        self._move("disk", entry.size, self._disk)
        self._files.append(entry)
        while sum(each.size for each in self._files) > store.cap:
            self._files.popleft().lost = True

    def _read(self, entry, first, targets):
        if written := entry.written:
            written.result()
        self._move("device", sum(map(len, targets)), self._disk)
        return not entry.lost
