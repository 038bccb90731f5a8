"""Seconds to the first text: with no compiled kernels, with them, and after an unload.

python bench/start_times.py MODEL [--rounds 3]

The first two time the whole of `mag run MODEL hi`, in a new `MAG_HOME`. Read the model's file once
beforehand, so that it is in the page cache.
"""

import argparse
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from mag import library
from mag.engine import Engine, EngineOptions, Event, Finished, Request
from mag.engine.commands import Unload


def from_the_start(model: str) -> float:
    command = [sys.executable, "-m", "mag", "run", model, "hi", "--max-tokens", "16"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.monotonic() - began
        _, errors = process.communicate()
    if process.returncode:
        sys.exit(errors.decode())
    return seconds


def after_unloads(model: str, rounds: int) -> list[float]:
    """Each from a request to its first token. The first load is left out."""
    seconds = []
    with Engine(EngineOptions()) as engine:
        served = engine.add_model(library.resolve(model))
        for turn in range(rounds + 1):
            events: queue.SimpleQueue[Sequence[Event]] = queue.SimpleQueue()
            began = time.monotonic()
            engine.submit(Request(served.id, [turn] * 20, 1), events.put)
            while not (ends := [event for event in events.get() if isinstance(event, Finished)]):
                pass
            seconds.append(time.monotonic() - began)
            if ends[0].error:
                sys.exit(ends[0].error)
            engine.command(Unload())
            while engine.snapshot.models[0].state != "unloaded":
                time.sleep(0.02)
    return seconds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3, help="of all but the first figure")
    parser.add_argument("--home", help="an empty folder, to keep the compiled kernels in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["MAG_HOME"] = args.home or home
        print(f"with no compiled kernels: {from_the_start(args.model):.1f} s")
        warm = [from_the_start(args.model) for _ in range(args.rounds)]
        print(f"with them: {statistics.median(warm):.1f} s")
        print(f"after an unload: {statistics.median(after_unloads(args.model, args.rounds)):.1f} s")


if __name__ == "__main__":
    main()
