"""Measures how fast bytes move on this machine. It takes about a second."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from mag.engine.errors import one_line
from mag.engine.status.snapshot import Bandwidths
from mag.errors import MagError
from mag.hardware import bandwidth
from mag.kernels.backends import select
from mag.library.local import files_of

if TYPE_CHECKING:
    from mag.kernels.runtime.backend import Backend

log = logging.getLogger(__name__)


def on_host(model: Path | None) -> Bandwidths:
    """On any thread."""
    return Bandwidths(bandwidth.of_ram(), on_disk(model) if model else None)


def on_disk(model: Path) -> float | None:
    """Reading the largest of its files, since its own path may be that of a small manifest."""
    try:
        return bandwidth.of_disk(max(files_of(model), key=os.path.getsize, default=model))
    except (MagError, OSError):  # the load will say what is wrong with them
        return None


def on_gpu(backend: Backend) -> tuple[float | None, float | None]:
    """Reading its own memory, and copying to it from the host's. On the engine's thread."""
    if select.on_host(backend.device_name):
        return None, None
    try:
        return backend.bandwidth(), backend.link_bandwidth()
    except (MagError, RuntimeError) as error:  # such as a card without room for the buffers
        log.warning("the GPU's bandwidth was not measured: %s", one_line(error))
        return None, None
