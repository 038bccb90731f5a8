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
from mag.tui.frame import Fit
from mag.tui.screens.dialogs import Field, Form
from mag.tui.screens.view import View
from mag.tui.widgets.memory import Memory
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED, Column, Line, Pane, bar, spare, wrap
from mag.tui.widgets.rows import Rows


def _download_bytes(name: str) -> int | None:
    entry = catalog.entries().get(name) or catalog.of_repository(name)
    return next(iter(entry.files.values()), entry.bytes) if entry and ":" not in name else None


def _shortened(name: str, width: int) -> str:
    """The owner goes first, since the end of a name tells variants apart."""
    return name if len(name) <= width else name.rpartition("/")[2]


def _roles(model: ModelStatus) -> str:
    return ", ".join(["default"] * model.default + ["pinned"] * model.pinned)


class Library(Rows):
    """The table of models."""

    @property
    def sizes(self) -> dict[str, int]:
        return {model.id: model.file_bytes for model in self.frame.page.models or ()}

    @property
    def fits(self) -> dict[str, Fit]:
        return self.frame.page.fits.models if self.frame.page.fits else {}

    @property
    def bases(self) -> dict[str, ModelStatus]:
        """Of each LoRA adapter or other name over a model's weights."""
        return {name: model for model in self.frame.snapshot.models for name in model.adapters}

    def keys(self) -> list[str]:
        """Those that are served, each with its adapters; then those on disk; then the catalog."""
        models, bases = self.frame.snapshot.models, self.bases
        own = sorted((m for m in models if m.id not in bases), key=lambda m: m.id.casefold())
        names = [name for model in own for name in (model.id, *model.adapters)]
        if self.frame.person:  # who can load no other
            return names
        names += sorted(self.sizes.keys() - names, key=lambda name: name.split("/")[-1].casefold())
        names += [STARTER] * (STARTER not in names)
        sources = {model.source for model in models if model.source != model.id}
        names = [name for name in names if name not in sources or name in self.sizes]
        present = {name.partition(":")[0] for name in (*names, *sources)}
        absent = (e.id for e in catalog.entries().values() if present.isdisjoint((e.id, e.repo)))
        return [*names, *absent]

    @property
    def chosen(self) -> str | None:
        """A path becomes an id once it is served, and the cursor follows it to the default."""
        default = wording.default_model(self.frame.snapshot)
        return default.id if default and self._chosen not in self.keys() else super().chosen

    @property
    def status(self) -> ModelStatus | None:
        return self.frame.snapshot.model(self.chosen or "")

    def caption(self) -> tuple[str, str]:
        disk, fits = self.frame.machine.disk, self.frame.page.fits
        free = f"{text.size(disk.free_bytes)} free" if disk else None
        premise = fits.premise if fits else "estimating" * bool(self.frame.page.models)
        return "Models", text.joined(text.one_line(premise), free, self.position)

    def lines(self, width: int, height: int) -> Sequence[Line]:
        judged = not self.frame.person
        rest = [
            Column("STATE", 17 if width >= 72 else 13, "left"),
            Column("FITS", 9 * judged, "left"),
            Column("FAMILY", 11 if width >= 130 else 0, "left"),
            Column("WEIGHTS", 7 if width >= 110 else 0, "left"),
            Column("CONTEXT", 7 if width >= 110 or not judged else 0),
            Column("FILES", 8 * (judged and width >= 72)),
            Column("MEMORY", 9 * (judged and width >= 96)),
            Column("TOK/S", 7 * judged),
        ]
        columns = [
            Column("  MODEL", min(64, spare(width, *(c.width for c in rest))), "left"),
            *rest,
        ]
        sizes, bases, cells = self.sizes, self.bases, dict[str, Sequence[Line]]()
        for name in self.keys():
            if name in bases:
                state = Content.styled("· shares weights", MUTED)
                cells[name] = [f"└ {text.one_line(name)}", state, *[""] * (len(rest) - 1)]
                continue
            model, fit = self.frame.snapshot.model(name), self.fits.get(name, Fit("", "", ""))
            cells[name] = [
                _shortened(text.one_line(name), columns[0].width - 2),
                self._state(model, here=name in sizes),
                fit.fits,
                text.one_line(model.family) if model else "",
                text.one_line(model.quant) if model else "",
                text.tokens(model.context) if model and model.context else "",
                text.size(size) if (size := sizes.get(name) or _download_bytes(name)) else "-",
                fit.memory,
                fit.speed,
            ]
        return self.table(columns, cells, height)

    def _state(self, model: ModelStatus | None, *, here: bool) -> Content:
        if model is None:
            known = self.frame.page.models is not None
            return Content.styled("· on disk" if here else "· to download" * known, MUTED)
        if model.state == "unloaded":
            return Content(f"○ {_roles(model) or 'served'}")
        if model.state == "failed":
            return Content.styled("✗ failed", ERROR)
        if model.state == "ready":
            both = model.default and model.pinned  # for which there is no room beside `loaded`
            state = ", ".join(filter(None, ("" if both else "loaded", _roles(model))))
            return Content.assemble(("● ", ACCENT), state)
        share = wording.fraction(model.progress)
        figure = "" if share is None else f" {text.percent(min(share, 0.99))}"
        return Content.assemble(("◐ ", ACCENT), model.state, figure)


class About(Pane):
    """The pane that describes the chosen model."""

    library: Library

    def caption(self) -> tuple[str, str]:
        name = self.library.chosen or ""
        fit = self.library.fits.get(name)
        return text.one_line(name), f"needs {fit.memory}" if fit else ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        library = self.library
        if library.chosen is None:
            return ["This server has no model yet."]
        if base := library.bases.get(library.chosen):
            sharing = Content.styled("It loads and unloads with that model.", MUTED)
            return [f"A LoRA adapter or a further name over {text.one_line(base.id)}.", sharing]
        if (model := library.status) is None:
            if library.chosen in library.sizes:
                return ["Press enter to load it and make it the default."]
            if entry := catalog.entries().get(library.chosen or ""):
                advice = "Press enter to download and serve it."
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
            chats = [m for m in self.frame.snapshot.models if m.task == "generate"]
            alone = len(chats) == 1 and not model.adapters
            use = "It is the default, and answers whatever names no other served model."
            if not alone:  # an unknown name is then refused
                use = "It is the default, and also answers requests that name no model."
        pin = "pinned" if model.pinned else None
        return [text.one_line(text.joined(facts, pin)), Content.styled(use, MUTED)]


class ModelsScreen(View):
    """The screen that downloads, loads and unloads models."""

    NAME, TOPIC = "models", "models"
    LEGEND = (
        ("default", "Answers requests that name no model"),
        ("served", "Loads at its next request"),
        ("pinned", "Stays loaded until it is told to unload"),
        ("on disk", "In the Hugging Face cache, or in another program's folder"),
        ("FITS", "yes, no, the longest context, or what it would spill to"),
        ("TOK/S", "Decode speed at that context. ~ marks an estimate"),
    )
    OWNERS_ACTIONS = frozenset({"load", "unload", "abandon", "download"})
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
        offers["load"] &= self._library.chosen not in self._library.bases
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
