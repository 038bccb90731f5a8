"""A few cases that a backend must pass before it serves with a driver that mag has not met."""

from __future__ import annotations

import hashlib
import logging
from contextlib import suppress

from mag import paths
from mag.errors import MagError
from mag.kernels.checks import verdicts
from mag.kernels.runtime.backend import Backend

log = logging.getLogger(__name__)

CASES = ("norm", "route", "linear-q4k", "experts-k", "attention-128", "delta-wide")


def spot_check(backend: Backend) -> None:
    """Raises `MagError` if a kernel is wrong. A pass is remembered, by the fingerprint."""
    digest = hashlib.sha256(backend.fingerprint.encode()).hexdigest()[:24]
    passed = paths.cache_dir() / "checked" / digest
    if passed.exists():
        return
    log.info("checking the kernels on %s, once for this driver", backend.device_name)
    for verdict in verdicts.verdicts(backend, CASES):
        if not verdict.passed:
            found = verdict.fault or f"it is off by {verdict.error:.2g}"
            raise MagError(
                f"{backend.device_name} fails the check {verdict.name} ({found}): update its "
                "driver, or use --device cpu; `mag doctor` runs every check"
            )
    with suppress(OSError):
        paths.write_atomically(passed, b"", secret=False)
