"""`mag tune`."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mag.cli.console import print_json, print_table
from mag.cli.meter import Meter
from mag.cli.options import ENGINE, Json, OptionalModel, as_options, with_settings
from mag.errors import MagError
from mag.settings import Settings

if TYPE_CHECKING:
    from mag.engine import Engine
    from mag.kernels.tuner.progress import TuningProgress

_TITLES = ("KERNEL", "STEP", "SHARE", "TRIED", "DEFAULT", "BEST", "GAIN", "LIMIT")


@with_settings(*ENGINE)
def tune(
    settings: Settings,
    model: OptionalModel = None,
    seconds: Annotated[float, typer.Option(metavar="N", help="The time budget.")] = 60,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the saved results to a file.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--import", metavar="FILE", help="Add a file's results.")
    ] = None,
    json: Json = False,
) -> None:
    """Find and save the fastest kernels for this machine.

    With --export or --import and no MODEL, nothing is measured.
    """
    from mag.kernels.tuner import store

    moved = {"imported": store.import_from(source)} if source else {}
    measuring = model is not None or not (export or source)
    report = _measure(settings, model, seconds, json) if measuring else {}
    moved |= {"exported": store.export_to(export)} if export else {}
    if json:
        print_json(report | moved)
    else:
        for verb, count in moved.items():
            print(f"{verb.capitalize()} {count} results.")


def _measure(settings: Settings, model: str | None, seconds: float, json: bool) -> dict[str, Any]:
    if not (math.isfinite(seconds) and seconds > 0):
        raise MagError(f"--seconds must be more than 0, not {seconds:g}")
    from mag.cli import choice
    from mag.engine import Engine, EngineOptions
    from mag.engine.commands import Tune
    from mag.tui import text, wording

    engine = Engine(as_options(EngineOptions, settings, tune=False, idle=0.0))
    served = choice.add(engine, model)
    with engine:
        choice.load(engine, served)
        engine.command(Tune("redo", served.id, seconds))
        progress = _follow(engine, served.id)
        snapshot = engine.snapshot
    devices = [device.name for device in snapshot.devices]
    report = {"model": served.id, "device": snapshot.device, "devices": devices, **asdict(progress)}
    if json:
        return report
    if progress.tasks:
        print_table(_TITLES, map(wording.task_cells, progress.tasks))
        print()
    faster = sum((task.best_us or math.inf) < (task.default_us or 0) for task in progress.tasks)
    earlier = "with earlier results, " if faster > progress.done else ""
    named = ", ".join(devices)
    print(
        f"Tuned {progress.done} of {text.counted(progress.total, 'kernel')} on {named} "
        f"in {progress.seconds_used:.0f} s; {earlier}{faster} beat the default."
    )
    return report


def _follow(engine: "Engine", model_id: str) -> "TuningProgress":
    with Meter() as meter:
        while True:
            snapshot = engine.snapshot
            model = snapshot.model(model_id)
            if model is None or model.error or snapshot.error:
                raise MagError(f"tuning failed: {(model and model.error) or snapshot.error}")
            if tuning := model.tuning:
                if tuning.state == "done":
                    return tuning
                spent = tuning.seconds_used / tuning.seconds_budget if tuning.seconds_budget else 0
                meter.show(
                    f"tuning {model_id}",
                    max(spent, tuning.done / max(1, tuning.total)),
                    f"{tuning.done}/{tuning.total} kernels, {tuning.seconds_used:.0f} s",
                )
            time.sleep(0.2)
