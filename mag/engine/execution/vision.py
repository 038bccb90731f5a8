"""Runs a model's vision encoder on the engine's thread, in short slices between its steps."""

from __future__ import annotations

import time
from collections import OrderedDict, abc
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
import torch

from mag.engine.cache.budget import MemoryBudget, size_text
from mag.engine.request import PromptImage
from mag.engine.scheduling.sequence import Sequence
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.runtime.backend import Backend
from mag.models.vision import VisionEncoder
from mag.models.vision.encoder import Encoding, Pixels
from mag.models.vision.layers import Layers

SLICE_SECONDS = 0.04  # of encoding, after which other sequences get as long
_KEPT_BYTES = 64 << 20  # of embeddings that no sequence is reading
_SLICE_NUMBERS = 1 << 15  # the activations of a row within a slice, at most
_WIDENED = 96 << 20  # bytes of one layer's matrices in the type that they are multiplied in

_Key = tuple[str, str, bytes]  # the encoder's identity, a cache salt, and the image's digest


@dataclass
class _Job:
    key: _Key
    pixels: Future[Pixels]
    slices: Encoding
    working_bytes: int


class VisionRunner:
    """Gives waiting sequences their images' embeddings, one image at a time.

    The encoder loads at the first image. Between images it is evicted like a cached prefix.
    """

    def __init__(self, backend: Backend, budget: MemoryBudget) -> None:
        self.encoded = 0  # images so far
        self.short_of_memory = False  # an image waits for other sequences to give some back
        self._backend, self._budget = backend, budget
        self._layers: Layers | None = None
        self._loaded: str | None = None  # the identity of the encoder that is whole in `_layers`
        self._weight_bytes = 0
        self._job: _Job | None = None
        self._embeddings: OrderedDict[_Key, torch.Tensor] = OrderedDict()  # on the host
        self._reading: set[_Key] = set()
        self._resizing = ThreadPoolExecutor(1, "mag-images")
        self._used = self._resumes = 0.0

    @property
    def nbytes(self) -> int:
        """On the device."""
        kept = sum(each.nbytes for each in self._embeddings.values()) * self._budget.on_host
        return self._weight_bytes + kept + (self._job.working_bytes if self._job else 0)

    @property
    def pinned_bytes(self) -> int:
        return self.nbytes if self._job else 0

    @property
    def idle_since(self) -> float | None:
        """If there is anything for `unload` to free."""
        unread = not self._reading.issuperset(self._embeddings)
        return self._used if (self._layers or unread) and not self._job else None

    def waiting(self, running: abc.Sequence[Sequence]) -> list[Sequence]:
        """Those whose next chunk needs an image that is yet to be encoded."""
        needs = {seq: key for seq in running if (key := _need(seq))}
        self._reading = set(needs.values())
        if self._job and self._job.key not in self._reading:
            self._end_job()
        waiting = [seq for seq, key in needs.items() if key not in self._embeddings]
        self.short_of_memory &= bool(waiting)
        return waiting

    def due(self, *, alone: bool) -> bool:
        return alone or time.monotonic() >= self._resumes

    def work(
        self, waiting: abc.Sequence[Sequence], *, alone: bool, may_wait: bool
    ) -> tuple[Sequence, MagError] | None:
        """One slice. It gives the sequence that has failed.

        `alone`: nothing else could run. `may_wait`: others hold memory that they can give back.
        """
        job, began = self._job, time.monotonic()
        seq = next(seq for seq in waiting if not job or _need(seq) == job.key)
        try:
            if job := job or self._begin(seq, may_wait=may_wait):
                wait([job.pixels], SLICE_SECONDS * alone * bool(self._loaded))
                self._advance(job, began + SLICE_SECONDS)
        except torch.OutOfMemoryError:
            self._fail()
            return seq, OutOfMemoryError("out of memory: another program took the encoder's")
        except MagError as error:
            self._fail()
            return seq, error
        finally:
            self._used = time.monotonic()
            self._resumes = 2 * self._used - began
        return None

    def given(self, seq: Sequence, count: int) -> list[torch.Tensor]:
        """The values of `ImageValues` for a sequence's next chunk."""
        assert seq.images
        spans, start = seq.images, seq.num_scheduled
        embeddings, is_text = torch.zeros(count, spans.encoder.width), torch.ones(count, 1)
        if (image := spans.at(start)) and (key := _need(seq)):
            self._embeddings.move_to_end(key)
            rows = torch.cat([torch.arange(at, at + n) for at, n in image.runs]) - start
            inside = (rows >= 0) & (rows < count)
            embeddings[rows[inside]], is_text[rows[inside]] = self._embeddings[key][inside], 0
        places = np.arange(start, start + count)
        rotations = [places, *([places - places % spans.block] if spans.block else [])]
        positions = map(spans.positions, rotations if spans.encoder.axes else [])
        return [embeddings, is_text, *map(torch.from_numpy, positions)]

    def unload(self) -> None:
        self._layers, self._loaded, self._weight_bytes = None, None, 0
        self._forget(0)
        self._return_memory()

    def close(self) -> None:
        self._fail()
        self._resizing.shutdown(wait=False, cancel_futures=True)

    def _begin(self, seq: Sequence, *, may_wait: bool) -> _Job | None:
        """None if it has to wait for other sequences' memory."""
        image, key = seq.images and seq.images.at(seq.num_scheduled), _need(seq)
        assert seq.images and image and key
        encoder, budget = seq.images.encoder, self._budget
        if self._loaded != key[0]:
            self.unload()
        unloaded = Layers(encoder.tower, self._backend.device)
        working, self._used = _working_bytes(encoder, image, unloaded.slice_rows), time.monotonic()
        need = encoder.tower.nbytes + working
        fits = need <= budget.unpinned() and all(  # twice, since the encoder may be what goes
            budget.find_room(need - self._weight_bytes) for _ in range(2)
        )
        self.short_of_memory = may_wait and not fits
        if not fits:
            if may_wait:
                return None
            cause = f"the vision encoder needs {size_text(need)}, but {budget.figures()}"
            raise OutOfMemoryError(f"out of memory: {cause}")
        pixels = self._resizing.submit(lambda: encoder.resized(image.open()))
        layers = self._layers = self._layers or unloaded
        self._weight_bytes = encoder.tower.nbytes
        self._job = _Job(key, pixels, self._encoding(encoder, layers, pixels), working)
        return self._job

    def _encoding(self, encoder: VisionEncoder, layers: Layers, pixels: Future[Pixels]) -> Encoding:
        if not self._loaded:
            yield from layers.load()
            self._loaded = encoder.tower.checkpoint.identity
            yield
        return (yield from encoder.encode(layers, pixels.result()))

    def _advance(self, job: _Job, deadline: float) -> None:
        try:
            while not self._loaded or job.pixels.done():
                next(job.slices)
                self._backend.fence().wait()
                if time.monotonic() >= deadline:
                    break
        except StopIteration as end:
            if not (embeddings := end.value.cpu()).isfinite().all():
                raise MagError(
                    "the vision encoder's result is not finite: check its files"
                ) from None
            self._embeddings[job.key] = embeddings
            self.encoded += 1
            self._forget(_KEPT_BYTES)
            self._end_job()

    def _end_job(self) -> None:
        self._job = None
        if self._loaded:
            self._return_memory()
        else:
            self.unload()

    def _fail(self) -> None:
        self._job = None
        self.unload()

    def _forget(self, kept: int) -> None:
        for key in reversed([key for key in self._embeddings if key not in self._reading]):
            if (kept := kept - self._embeddings[key].nbytes) < 0:
                del self._embeddings[key]

    def _return_memory(self) -> None:
        if not self._budget.on_host:
            torch.accelerator.empty_cache()


def _need(seq: Sequence) -> _Key | None:
    if seq.phase == "prefill" and seq.images and (image := seq.images.at(seq.num_scheduled)):
        return seq.images.encoder.tower.checkpoint.identity, seq.request.cache_salt, image.digest
    return None


def _working_bytes(encoder: VisionEncoder, image: PromptImage, slice_rows: int) -> int:
    tokens = sum(count for _, count in image.runs)
    numbers = encoder.working_numbers(image.size) + 2 * tokens * encoder.width
    small = encoder.tower.nbytes  # a small encoder's slices and layers are small too
    return 4 * numbers + min(4 * slice_rows * _SLICE_NUMBERS + _WIDENED, 2 * small)
