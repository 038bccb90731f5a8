"""The two lines above every screen: what is served, where, and what the engine is doing."""

from collections.abc import Sequence

from textual.content import Content

from mag.tui import text, wording
from mag.tui.source import Frame
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED, WARNING, Drawing, spread


class Banner(Drawing):
    def __init__(self, frame: Frame, tabs: Sequence[str], current: str) -> None:
        super().__init__(frame)
        self._tabs, self._current = tabs, current

    def draw(self, width: int, height: int) -> list[Content]:
        state = self._state()
        tabs = Content(" ").join(
            Content.styled(f"[{n} {tab.title()}]", f"bold {ACCENT}")
            if tab == self._current
            else Content.styled(f" {n} {tab.title()} ", MUTED)
            for n, tab in enumerate(self._tabs, 1)
        )
        activity = self._activity().truncate(max(1, width - tabs.cell_length - 1), ellipsis=True)
        return [
            spread(self._identity(width - state.cell_length - 1), state, width),
            spread(tabs, activity, width),
        ]

    def _identity(self, room: int) -> Content:
        """Details drop out, least useful first, until the line fits."""
        snapshot, endpoint = self.frame.snapshot, self.frame.endpoint
        model = wording.default_model(snapshot)
        name = text.one_line(model.id.rpartition("/")[2]) if model else "no model"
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
        if model is None or model.state == "unloaded":
            return Content.styled("○ listening", MUTED)
        if model.state != "ready":
            return Content.assemble(("◐ ", ACCENT), model.state)
        if speed := snapshot.tokens_per_second:
            return Content.assemble(("● ", ACCENT), (f"{text.rate(speed)} tok/s", "bold"))
        uptime = text.duration(snapshot.time - snapshot.started)
        return Content.assemble(("● ", ACCENT), f"serving {uptime}")

    def _activity(self) -> Content:
        snapshot = self.frame.snapshot
        if self.frame.problem:
            return Content.styled(text.one_line(self.frame.problem), WARNING)
        if busy := wording.busy_model(snapshot):
            return Content.styled(f"{busy.state} {wording.progress(busy)}".strip(), MUTED)
        model = wording.default_model(snapshot)
        if model and model.error and snapshot.sessions:  # or else their pane shows it
            return Content.styled(text.one_line(model.error), ERROR)
        return Content.styled(wording.tuning(model, snapshot) if model else "", MUTED)
