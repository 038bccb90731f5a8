"""Packed matrices in the cache folder, so that a later load neither quantises nor packs them.

They are read and not mapped. The kernels need huge pages, and a file that was cut short under a
mapping would kill the process.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

from mag.kernels.backends.cpu import packing
from mag.kernels.backends.cpu.cache_folders import folder_for, take_up
from mag.kernels.backends.cpu.native import Native
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.backend import Saving
from mag.version import __version__

log = logging.getLogger(__name__)

LEAST_BYTES = 32 << 20  # a smaller model is packed in a moment
_VERSION = 1
_SPARE_BYTES = 4 << 30  # of the disk, which stay free


class SavedWeights:
    """A file for each matrix: its bytes, and a CRC-32 of them and of the file's place."""

    def __init__(self, graph: Graph, native: Native, saving: Saving) -> None:
        outline = [(w.name, w.shape, w.layout.name) for w in graph.weights]
        model, kernels = f"{saving.identity} {outline}", f"{__version__} {native.path.stem}"
        self._folder = folder_for("weights", _VERSION, model, kernels)
        self._native = native
        self._numbers = {weight: number for number, weight in enumerate(graph.weights)}
        self._writes = False
        with self._or_stop_writing():
            take_up(self._folder)
            _trim(self._folder, saving.disk_bytes - graph.weight_bytes)
            self._writes = True

    def pack(self, weight: Weight) -> torch.Tensor:
        path = self._folder / str(self._numbers[weight])
        packed = packing.room_for(weight, self._native)
        data = packed.view(-1).numpy().data
        with contextlib.suppress(OSError), path.open("rb") as file:
            if file.readinto(data) == len(data) and file.read(5) == _seal(path, data):
                return packed
            log.warning("%s is damaged, and is packed again", path)
        packing.pack(weight, self._native, packed)
        with self._or_stop_writing():
            if self._writes and shutil.disk_usage(self._folder).free > len(data) + _SPARE_BYTES:
                with path.open("wb") as file:
                    file.writelines((data, _seal(path, data)))
        return packed

    @contextlib.contextmanager
    def _or_stop_writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("packed weights are not saved, so the next load is slower: %s", error)
            self._writes = False


def _seal(path: Path, data: memoryview) -> bytes:
    place = zlib.crc32(f"{path.parent.name}/{path.name}".encode())
    return zlib.crc32(data, place).to_bytes(4, "little")


def _trim(own: Path, room: int) -> None:
    """Of the other models' folders, keep those used last that fit in `room` bytes."""
    others = [folder for folder in own.parent.glob("v*/") if folder != own]
    for folder in sorted(others, key=lambda it: it.stat().st_mtime, reverse=True):
        size = sum(file.stat().st_size for file in folder.iterdir())
        if size > room:
            shutil.rmtree(folder)
        else:
            room -= size
