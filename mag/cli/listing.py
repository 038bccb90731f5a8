"""`mag list` and `mag ps`."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note, print_json, print_table
from mag.cli.options import CLIENT, Json, Url, with_settings
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.engine.status.snapshot import ModelStatus, Snapshot


def list_models(
    words: Annotated[
        str, typer.Argument(metavar="[WORDS]", help="Only names with this.", show_default=False)
    ] = "",
    json: Json = False,
) -> None:
    """List the models on this machine, newest first. `mag models` says what fits."""
    from mag.library import STARTER
    from mag.library.survey import on_disk

    found = [model for model in on_disk() if words.casefold() in model.name.casefold()]
    found.sort(key=lambda model: model.modified, reverse=True)
    if json:
        print_json([asdict(model) for model in found])
        return
    now = time.time()
    rows = (
        (m.name, m.found_in, text.size(m.file_bytes), f"{text.duration(now - m.modified)} ago")
        for m in found
    )
    print_table(("NAME", "FOUND IN", "SIZE", "MODIFIED"), rows, left=2, fold=False)
    if not (found or words):
        note(f"there is no model on this machine yet: `mag pull {STARTER}` fetches a small one")


@with_settings(*CLIENT)
def ps(
    settings: Settings,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Also those that are served but not loaded.")
    ] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """List the server's loaded models. The default comes first."""
    from mag.cli import running

    snapshot = running.connect(settings, url).snapshot()
    shown = [model for model in snapshot.models if everything or model.state != "unloaded"]
    if json:
        print_json([asdict(model) for model in shown])
        return
    titles = ("NAME", "STATE", "DEVICE", "SIZE", "CONTEXT", "REQS")
    print_table(titles, (_row(model, snapshot) for model in shown), left=3, fold=False)
    for model in shown:
        if model.adapters:
            note(f"{model.id} is also served as {', '.join(model.adapters)}")
        if model.state == "failed" and model.error:
            note(f"{model.id} failed: {model.error}")
    if snapshot.models and not shown:
        note("no model is loaded now: `mag ps -a` lists those that a request would load")


def _row(model: "ModelStatus", snapshot: "Snapshot") -> tuple[str, ...]:
    from mag.tui import wording

    loaded, names = model.state == "ready", (model.id, *model.adapters)
    return (
        model.id,
        ("loaded" if loaded else model.state) + ", pinned" * model.pinned,
        ("split" if model.layout else snapshot.device) if loaded else "-",
        text.size(model.weight_bytes) if model.weight_bytes else "-",
        f"{model.context:,}" if model.context else "-",
        str(sum(session.model in names for session in wording.running(snapshot))),
    )
