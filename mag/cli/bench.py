"""`mag bench`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note, print_json, print_table
from mag.cli.meter import Meter
from mag.cli.options import ENGINE, Json, OptionalModel, as_options, with_settings
from mag.errors import MagError
from mag.settings import Settings, flag

if TYPE_CHECKING:
    from mag.bench import Benchmark, Run

_WATCH_SECONDS = 0.25


def _option(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help)


@with_settings(*ENGINE, "replicas")
def bench(
    settings: Settings,
    context_: typer.Context,
    model: OptionalModel = None,
    workload: Annotated[
        str | None, _option("NAME", "speed (default), prose, agents, load, recall or quality.")
    ] = None,
    depth: Annotated[str | None, _option("N,N", "Prompt lengths in tokens.")] = None,
    sessions: Annotated[str | None, _option("N", "Requests or agents at once.")] = None,
    tokens: Annotated[str | None, _option("N", "Tokens to decode, or to score.")] = None,
    questions: Annotated[str | None, _option("N", "For recall: facts to ask for.")] = None,
    baseline: Annotated[
        str | None, _option("MODEL", "For quality: the 16-bit model to compare with.")
    ] = None,
    text: Annotated[
        str | None, _option("KINDS", "For quality: prose (default), code, legal or tools.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Measure an OpenAI-compatible server instead."),
    ] = None,
    api_key: Annotated[str | None, _option("KEY", "That server's key.")] = None,
    untuned: Annotated[
        bool, typer.Option("--untuned", help="Measure the default kernels.")
    ] = False,
    history: Annotated[bool, typer.Option("--history", help="Show earlier runs.")] = False,
    export: Annotated[Path | None, _option("FILE", "Also write a .json or .md report.")] = None,
    json: Json = False,
) -> None:
    """Measure speed, memory or accuracy. With --url, it measures any server."""
    from mag import bench
    from mag.bench.report import check_name

    chosen = bench.find("speed" if workload is None else workload)
    if export:
        check_name(export)
    if history:
        runs = bench.history(workload)
        _show_history(runs, json=json)
        if export:
            bench.export(runs, export)
        return

    typed = {"depth": depth, "sessions": sessions, "tokens": tokens, "questions": questions}
    typed |= {"baseline": baseline, "text": text}
    if any(parameter.name == "kv" for parameter in chosen.parameters):
        typed["kv"] = context_.params["kv"]  # only the flag narrows the comparison to one type
    parameters = chosen.parse(typed)
    with contextlib.ExitStack() as stack:
        target: bench.Target
        neighbours = []
        if url is not None:
            for name in (*ENGINE, "replicas", "untuned"):
                if context_.params[name] is not None and context_.params[name] is not False:
                    raise MagError(f"{flag(name)} cannot change the server at --url: leave it out")
            target = bench.Remote(url, model, api_key)
        elif api_key is not None:
            raise MagError("--api-key is for the server at --url: give both, or neither")
        else:
            from mag.cli import choice, running
            from mag.engine import EngineOptions
            from mag.replicas import open_engine

            together = max(parameters.sessions, EngineOptions.sessions)
            changes = {"tune": False, "idle": 0.0, "disk": 0, "sessions": together}
            options = as_options(EngineOptions, settings, untuned=untuned, **changes)
            if context_.params["replicas"] is not None and not chosen.replicated:
                raise MagError(f"the {chosen.name} workload measures one replica: omit --replicas")
            engine = open_engine(options, settings.replicas if chosen.replicated else 1)
            target = bench.Local(engine, choice.add(engine, model).id)
            stack.enter_context(engine)
            neighbours = [bench.Remote(r.url, None, settings.api_key) for r in running.records()]
        run = _follow(bench.Benchmark(chosen, parameters, target, neighbours))
    if json:
        print_json([row | {"disturbed": True} if run.other_requests else row for row in run.rows])
    else:
        _show(run)
    for line in run.notes:
        note(line)
    if export:
        bench.export([run], export)


def _follow(benchmark: Benchmark) -> Run:
    from mag.bench.watch import STARTING

    with ThreadPoolExecutor(1) as pool, Meter() as meter:
        job = pool.submit(benchmark.run)
        try:
            while not wait([job], _WATCH_SECONDS).done:
                if (progress := benchmark.progress).stage != STARTING:
                    meter.show(progress.stage, progress.share)
            return job.result()
        except BaseException:
            benchmark.cancel()
            if benchmark.rows:
                note("`mag bench --history` has the rows that were measured")
            raise


def _show(run: Run) -> None:
    from mag.bench import cell

    rows = ([cell(column, row) for column in run.columns] for row in run.rows)
    words = sum(column.unit == "text" for column in run.columns)
    print_table([column.title.upper() for column in run.columns], rows, left=words)


def _show_history(runs: Sequence[Run], *, json: bool) -> None:
    from mag.tui import text

    if json:
        print_json([run.to_json() for run in runs])
        return
    if not runs:
        note("no run is stored yet")
    for run in reversed(runs):  # the newest ends up beside the prompt
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        setup = run.setup
        facts = text.joined(when, run.workload, setup.model, setup.url or setup.device, run.caveat)
        print(text.one_line(facts))
        _show(run)
        print()
