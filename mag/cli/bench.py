"""`mag bench`."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Annotated

import typer

from mag.cli.console import Meter, print_json, print_table
from mag.cli.options import ENGINE, Json, OptionalModel, as_options, with_settings
from mag.errors import MagError
from mag.settings import Settings
from mag.tui import text

_WATCH_SECONDS = 0.25


def _depths(given: str) -> list[int]:
    parts = given.replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"[1-9]\d{0,9}", part) for part in parts):
        raise MagError(f"--depth must be token counts with commas, such as 512,4096, not {given!r}")
    return [int(part) for part in parts]


@with_settings(*ENGINE)
def bench(
    settings: Settings,
    model: OptionalModel = None,
    workload: Annotated[str, typer.Option(metavar="NAME", help="What to measure.")] = "speed",
    depth: Annotated[str, typer.Option(metavar="N,N", help="Prompt lengths in tokens.")] = "512",
    sessions: Annotated[int, typer.Option(min=1, metavar="N", help="Requests at once.")] = 1,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens to decode.")] = 256,
    json: Json = False,
) -> None:
    """Measure prefill and decode speed."""
    if workload != "speed":
        raise MagError(f"--workload must be speed, not {workload!r}")
    depths = _depths(depth)
    from mag.bench import speed
    from mag.cli import choice
    from mag.engine import Engine, EngineOptions

    together = max(sessions, EngineOptions.sessions)
    engine = Engine(as_options(EngineOptions, settings, tune=False, idle=0.0, sessions=together))
    served = choice.add(engine, model)
    results: list[speed.Result] = []
    with ThreadPoolExecutor(1) as pool, engine, Meter() as meter:
        job = pool.submit(speed.run, engine, served.id, depths, sessions, tokens, results.append)
        while not wait([job], _WATCH_SECONDS).done:
            snapshot, done = engine.snapshot, len(results)
            if snapshot.models[0].state != "ready":
                meter.loading(snapshot)
            elif done < len(depths):
                meter.show(f"measuring depth {depths[done]}", done / len(depths))
        job.result()
    if json:
        print_json([asdict(result) for result in results])
        return
    rows = (
        (str(r.depth), str(r.sessions), text.rate(r.prefill_tok_s), text.rate(r.decode_tok_s))
        for r in results
    )
    print_table(("DEPTH", "SESSIONS", "PREFILL TOK/S", "DECODE TOK/S"), rows, left=0)
