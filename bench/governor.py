"""How well the governor holds its limits.

    python bench/governor.py MODEL.gguf

It takes about 50 s once the model has loaded, and changes no setting of the device.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mag import library
from mag.engine import Engine, EngineOptions, Event, Finished, Request, Token
from mag.engine.commands import Limit
from mag.hardware import number_gpus_by_bus
from mag.kernels.backends.select import open_gauge


class Traffic:
    """Sessions that each send the next request as soon as the last has ended."""

    def __init__(self, engine: Engine, sessions: int, prompt: int, reply: int) -> None:
        self.tokens = 0
        self._engine, self._reply, self._going = engine, reply, True
        self._model = engine.models()[0]
        self._prompt = np.random.default_rng(0).integers(1000, size=prompt).tolist()
        self._handles = {}
        for session in range(sessions):
            self._send(session)

    def _send(self, session: int) -> None:
        def sink(events: Sequence[Event]) -> None:
            self.tokens += sum(isinstance(event, Token) for event in events)
            if isinstance(last := events[-1], Finished) and self._going:
                if last.error:
                    print(f"a request failed: {last.error}")
                else:
                    self._send(session)

        request = Request(
            self._model.id,
            self._prompt,
            self._reply,
            agent="bench",
            session=str(session),
            reuse_prefix=False,
            feed_seed=session,
        )
        self._handles[session] = self._engine.submit(request, sink)

    def close(self) -> None:
        self._going = False
        for handle in list(self._handles.values()):
            handle.cancel()


@dataclass(frozen=True)
class Window:
    speed: float
    watts: float | None
    heat: list[float]  # every 0.25 s

    def __str__(self) -> str:
        draw = "n/a" if self.watts is None else f"{self.watts:.0f} W"
        heat = "n/a"
        if self.heat:
            heat = f"{statistics.mean(self.heat):.1f} C ({min(self.heat)} to {max(self.heat)})"
        return f"{self.speed:.1f} tok/s, draw {draw}, temperature {heat}"


def measure(engine: Engine, traffic: Traffic | None, settle: float, seconds: float) -> Window:
    gauge = open_gauge(engine.snapshot.device)
    time.sleep(settle)
    gauge.watts()
    start, before, heat = time.monotonic(), traffic.tokens if traffic else 0, []
    while time.monotonic() - start < seconds:
        time.sleep(0.25)
        if (celsius := gauge.celsius()) is not None:
            heat.append(celsius)
    speed = (traffic.tokens - before) / (time.monotonic() - start) if traffic else 0.0
    return Window(speed, gauge.watts(), heat)


def held(engine: Engine) -> str:
    status = engine.snapshot.governor
    joules = f", {status.joules_per_token:.3g} J/token" if status.joules_per_token else ""
    return f"held by {status.holding} at share {status.share:.2f}{joules}"


def decoding(engine: Engine, scale: float) -> None:
    with contextlib.closing(Traffic(engine, 1, 16, 256)) as traffic:
        free = measure(engine, traffic, 1.0, 3 * scale)
        print(f"free-running, one session decoding: {free}")
        for percent in (25, 50, 75):
            engine.command(Limit(compute=percent))
            paced = measure(engine, traffic, 0.5, 3 * scale)
            print(f"compute {percent}: {paced.speed / free.speed:.1%} of the speed; {paced}")


def closed_loops(engine: Engine, idle: Window, scale: float) -> None:
    if idle.watts is None and not idle.heat:
        print("power and temperature: n/a, the device has no sensors")
        return
    with contextlib.closing(Traffic(engine, 4, 2048, 32)) as traffic:
        free = measure(engine, traffic, 4 * scale, 2 * scale)
        print(f"free-running, four sessions of prefill and decode: {free}")
        if idle.heat:
            target = round((statistics.mean(idle.heat) + statistics.mean(free.heat)) / 2)
            engine.command(Limit(temperature=max(20, target)))
            window = measure(engine, traffic, 11 * scale, 6 * scale)
            print(f"temperature target {target} C: {window}; {held(engine)}")
        if idle.watts and free.watts:
            target = round(idle.watts + 0.45 * (free.watts - idle.watts))
            engine.command(Limit(temperature="off", power=target))
            window = measure(engine, traffic, 5 * scale, 6 * scale)
            error = (window.watts or 0) / target - 1
            print(f"power target {target} W: {error:+.1%}; {window}; {held(engine)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--scale", type=float, default=1.0, help="lengthens every measurement")
    arguments = parser.parse_args()
    number_gpus_by_bus()
    sys.setswitchinterval(0.0005)  # as a serving process does
    with Engine(EngineOptions(arguments.device, tune=False, disk=0)) as engine:
        engine.add_model(library.resolve(arguments.model))
        engine.load()
        start = time.monotonic()
        idle = measure(engine, None, 0.5, 1.0)
        print(f"idle on {engine.snapshot.device}: {idle}")
        closed_loops(engine, idle, arguments.scale)
        engine.command(Limit(temperature="off", power="off"))
        decoding(engine, arguments.scale)
        print(f"took {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
