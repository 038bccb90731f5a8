"""The models that are served, on disk, on their way, or in the catalog."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget

from mag.engine.commands import Load, Unload
from mag.engine.status.snapshot import ModelStatus
from mag.errors import MagError
from mag.library import STARTER, catalog
from mag.tui import text, wording
from mag.tui.screens.dialogs import Field, Form
from mag.tui.screens.view import View
from mag.tui.widgets.memory import Memory
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED, Column, Line, Pane, bar, spare, wrap
from mag.tui.widgets.rows import Rows


def _download_bytes(name: str) -> int | None:
    entry = catalog.entries().get(name) or catalog.of_repository(name)
    return next(iter(entry.files.values()), entry.bytes) if entry and ":" not in name else None


class Library(Rows):
    """The table of models."""

    @property
    def sizes(self) -> dict[str, int]:
        return {model.id: model.file_bytes for model in self.frame.page.models or ()}

    def keys(self) -> list[str]:
        """By name, so that loading one moves no row; then the rest of the catalog."""
        names = {STARTER, *self.sizes, *(model.id for model in self.frame.snapshot.models)}
        present = {name.partition(":")[0] for name in names}
        absent = (e.id for e in catalog.entries().values() if present.isdisjoint((e.id, e.repo)))
        return [*sorted(names, key=str.casefold), *absent]

    @property
    def chosen(self) -> str | None:
        """A path becomes an id once it is served, and the cursor follows it to the default."""
        default = wording.default_model(self.frame.snapshot)
        return default.id if default and self._chosen not in self.keys() else super().chosen

    @property
    def status(self) -> ModelStatus | None:
        return self.frame.snapshot.model(self.chosen or "")

    def caption(self) -> tuple[str, str]:
        disk = self.frame.machine.disk
        free = f"{text.size(disk.free_bytes)} free on disk" if disk else None
        return "Models", text.joined(free, self.position)

    def lines(self, width: int, height: int) -> Sequence[Line]:
        rest = [
            Column("STATE", 17, "left"),
            Column("FAMILY", 11 if width >= 110 else 0, "left"),
            Column("WEIGHTS", 7 if width >= 90 else 0, "left"),
            Column("CONTEXT", 7 if width >= 90 else 0),
            Column("FILES", 8),
        ]
        columns = [
            Column("  MODEL", min(64, spare(width, *(c.width for c in rest))), "left"),
            *rest,
        ]
        sizes, cells = self.sizes, dict[str, Sequence[Line]]()
        for name in self.keys():
            model = self.frame.snapshot.model(name)
            cells[name] = [
                text.one_line(name),
                self._state(model, here=name in sizes),
                text.one_line(model.family) if model else "",
                text.one_line(model.quant) if model else "",
                text.tokens(model.context) if model and model.context else "",
                text.size(size) if (size := sizes.get(name) or _download_bytes(name)) else "-",
            ]
        return self.table(columns, cells, height)

    def _state(self, model: ModelStatus | None, *, here: bool) -> Content:
        if model is None or model.state == "unloaded":
            if model and model.default:
                return Content("○ default")
            known = self.frame.page.models is not None
            return Content.styled("· on disk" if here or model else "· to download" * known, MUTED)
        if model.state == "failed":
            return Content.styled("✗ failed", ERROR)
        if model.state == "ready":
            return Content.assemble(
                ("● ", ACCENT), "loaded, default" if model.default else "loaded"
            )
        share = wording.fraction(model.progress)
        figure = "" if share is None else f" {text.percent(min(share, 0.99))}"
        return Content.assemble(("◐ ", ACCENT), model.state, figure)


class About(Pane):
    """The pane that describes the chosen model."""

    library: Library

    def caption(self) -> tuple[str, str]:
        return text.one_line(self.library.chosen or ""), ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        library = self.library
        if (model := library.status) is None:
            if library.chosen in library.sizes:
                return ["Press enter to load it and make it the default."]
            if entry := catalog.entries().get(library.chosen or ""):
                advice = "Press enter to download and serve it. `mag models` says what fits."
                return [text.joined(entry.repo, entry.quants[0]), Content.styled(advice, MUTED)]
            return ["A small model to start with. Press enter to download and serve it."]
        if model.error:
            return wrap(f"✗ {text.one_line(model.error)}", width, ERROR)
        if model.state in wording.BUSY_STATES:
            words = f"  {model.state} {wording.progress(model)}"
            return [bar(wording.fraction(model.progress), width // 3) + words]
        facts = text.joined(
            model.family,
            f"{text.size(model.weight_bytes)} of {model.quant} weights",
            f"{model.context:,} tokens of context",
        )
        use = "It answers requests that name it."
        if model.task != "generate":
            route = "embeddings" if model.task == "embed" else "rerank"
            use = f"It answers at /v1/{route}, and is never the default for chat."
        elif model.default:
            use = "It is the default, and answers whatever names no other served model."
        return [text.one_line(facts), Content.styled(use, MUTED)]


class ModelsScreen(View):
    """The screen that downloads, loads and unloads models."""

    NAME, TOPIC = "models", "models"
    LEGEND = (
        ("default", "Answers requests for any model that mag does not serve"),
        ("on disk", "In the Hugging Face cache, or at a path that was named"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,l", "load", "load", key_display="enter", tooltip="Load it as the default"),
        Binding("u", "unload", "unload", tooltip="Unload it, once its replies have ended"),
        Binding("x", "abandon", "cancel", tooltip="Give up its download or its load"),
        Binding("d", "download", "download", tooltip="Download or open a model by name"),
    ]

    def panes(self) -> Iterable[Widget]:
        self._library, about = Library(self.frame, "first"), About(self.frame)
        about.library = self._library
        yield from (self._library, about, Memory(self.frame, "last"))

    def actions(self) -> set[str]:
        model = self._library.status
        state = model.state if model else "unloaded"
        spare_one = model is not None and state == "ready" and not model.default
        offers = {
            "move": len(self._library.keys()) > 1,
            "load": state in ("unloaded", "failed") or spare_one,
            "unload": state == "ready",
            "abandon": state in wording.BUSY_STATES and state != "unloading",
            "download": True,
        }
        offers["load"] &= not (spare_one and model and model.task != "generate")
        return {action for action, offered in offers.items() if offered}

    def action_load(self) -> None:
        self.send(Load(self._library.chosen))

    def action_unload(self) -> None:
        self.send(Unload(self._library.chosen))

    action_abandon = action_unload

    def action_download(self) -> None:
        def accept(values: dict[str, str]) -> None:
            if not (name := values["model"]):
                raise MagError("name a model, or press esc")
            self._library.choose(name)
            self.send(Load(name))

        hint = "A Hugging Face id (repo or repo:quant), or a path on the server."
        self.app.push_screen(Form("Serve a model", [Field("model", "", hint)], "gets it", accept))
