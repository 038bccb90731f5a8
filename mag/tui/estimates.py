"""The Models screen's estimates, made in a process of their own.

They trace every model, which in the server would take the GIL from the engine for seconds.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mag.engine import EngineOptions
from mag.errors import MagError, cause_of
from mag.library import LocalModel
from mag.tui import fit
from mag.tui.frame import Fit, Fits

if TYPE_CHECKING:
    from mag.library.survey import Listing


def estimate(options: EngineOptions, served: tuple[LocalModel, ...]) -> Fits:
    """Blocks until that process has ended."""
    command, given = [sys.executable, "-P", "-m", __name__], pickle.dumps((options, served))
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MagError(said or "the process that makes them was ended")
    fits: Fits = pickle.loads(done.stdout)
    return fits


def _estimate(options: EngineOptions, served: tuple[LocalModel, ...]) -> Fits:
    _, plan, found = fit.assess(options, further=served)
    models: dict[str, Fit] = {}
    # A bare id means a variant that is here, or else the first.
    for listing in sorted(found.listings, key=lambda listing: not listing.path):
        cells = Fit(fit.fits(listing, plan), fit.memory(listing), fit.speed(listing))
        for name in _names(listing, served):
            models.setdefault(name, cells)
    return Fits(f"for {fit.premise(plan)}", models)


def _names(listing: "Listing", served: tuple[LocalModel, ...]) -> Iterator[str]:
    """All that the screen may call it."""
    bare, colon, variant = listing.name.partition(":")
    yield listing.model
    if listing.in_catalog:
        yield from (bare, f"{listing.repository}{colon}{variant.upper()}")
    if listing.path:
        yield from (
            m.id for m in served if os.path.realpath(m.path) == os.path.realpath(listing.path)
        )


if __name__ == "__main__":
    try:
        pickle.dump(_estimate(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except Exception as error:
        sys.exit(cause_of(error))
