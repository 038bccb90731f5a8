"""The two lines above every screen: what is served, where, and what the engine is doing."""

from collections.abc import Sequence

from textual.content import Content

from mag.tui import text, wording
from mag.tui.frame import Frame
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED, WARNING, Drawing, fit, spread, tabs

ROOMY = 130  # columns from which the engine's activity fits beside the tabs


def _tight(names: Sequence[str], current: str) -> Content:
    """Tabs one space apart. The brackets of the current one take the spaces beside it."""
    at = names.index(current)
    before, after = " ".join(names[:at]), " ".join(names[at + 1 :])
    return Content.assemble((before, MUTED), (f"[{current}]", f"bold {ACCENT}"), (after, MUTED))


class Banner(Drawing):
    """The two lines above every screen."""

    def __init__(self, frame: Frame, names: Sequence[str], current: str) -> None:
        super().__init__(frame)
        self._tabs, self._current = names, current

    def draw(self, width: int, height: int) -> list[Content]:
        state, names = self._state(), [f"{n} {t.title()}" for n, t in enumerate(self._tabs, 1)]
        current = names[self._tabs.index(self._current)]
        brief = [name if name == current else name.split()[0] for name in names]
        menus = tabs(names, current), _tight(names, current), tabs(brief, current)
        menu = next((menu for menu in menus if menu.cell_length <= width), menus[-1])
        identity = self._identity(width - state.cell_length - 1)
        if self.frame.problem:
            identity = Content.styled(text.one_line(self.frame.problem), WARNING)
        activity = wording.activity(self.frame.snapshot) if width >= ROOMY else ""
        aside = Content.styled(activity, MUTED)
        return [
            spread(identity, state, width),
            menu + fit(aside, width - menu.cell_length, "right"),
        ]

    def _identity(self, room: int) -> Content:
        """Details drop out, least useful first, until the line fits."""
        snapshot, endpoint = self.frame.snapshot, self.frame.endpoint
        model = wording.default_model(snapshot)
        name = text.one_line(model.id.rpartition("/")[2]) if model else "no model" * bool(endpoint)
        quant = model.quant if model and model.quant.lower() not in name.lower() else ""
        for details in ((quant, snapshot.backend, endpoint), (quant, endpoint), (endpoint,), ()):
            rest = text.one_line(text.joined(*details))
            line = Content.assemble(
                ("mag", f"bold {ACCENT}"), "  ", (name, "bold"), (rest and f" · {rest}", MUTED)
            )
            if line.cell_length <= room:
                break
        return line

    def _state(self) -> Content:
        snapshot = self.frame.snapshot
        model = wording.default_model(snapshot)
        if self.frame.problem:
            return Content.styled("✗ no answer", ERROR)
        if snapshot.health == "failed" or (model and model.state == "failed"):
            return Content.styled("✗ failed", ERROR)
        if not self.frame.endpoint:
            return Content.assemble(("◐ ", ACCENT), "starting")
        if model is None or model.state == "unloaded":
            return Content.styled("○ listening", MUTED)
        if model.state != "ready":
            return Content.assemble(("◐ ", ACCENT), model.state)
        if speed := snapshot.tokens_per_second:
            mark = ("▲ ", WARNING) if snapshot.governor.holding else ("● ", ACCENT)
            return Content.assemble(mark, (f"{text.rate(speed)} tok/s", "bold"))
        uptime = text.duration(snapshot.time - snapshot.started)
        return Content.assemble(("● ", ACCENT), f"serving {uptime}")
