"""A row for each session, in an order that never changes under the cursor."""

from collections.abc import Sequence

from textual.content import Content

from mag.engine.status.snapshot import SessionStatus
from mag.tui import text, wording
from mag.tui.frame import Frame
from mag.tui.widgets.empty import empty_state
from mag.tui.widgets.pane import (
    ACCENT,
    ERROR,
    MUTED,
    SELECTED,
    WARNING,
    Column,
    Line,
    ScrollPane,
    bar,
    heading,
    row,
    spare,
)


def _columns(width: int, *, drafts: bool) -> list[Column]:
    roomy = width >= 92
    middle = [
        Column("STATE", 19 if width >= (106 if drafts else 92) else 13, "left"),
        Column("CONTEXT", 7),
        Column("CACHED", 6 if width >= 72 else 0),
        Column("OWN", 5 if width >= 72 else 0),
        Column("SHARED", 6 if width >= 72 else 0),
        Column("TTFT", 5 if roomy else 0),
        Column("TOK/S", 5),
        Column("DRAFT", 9 if roomy and drafts else 0),
    ]
    room = spare(width, *(column.width for column in middle)) - 2
    name = min(24, max(13, room - 12))
    history = min(30, room - name)
    title = f"LAST {history}s" if history >= 7 else ""
    return [Column("  AGENT", name, "left"), *middle, Column(title, history, "left")]


def _state(session: SessionStatus, now: float, width: int) -> Content:
    waited = text.duration(now - session.since)
    match session.state, session.finish_reason:
        case "decode", _:
            return Content.assemble(("● ", ACCENT), "decode")
        case "prefill", _:
            share = min(0.99, session.prefilled_tokens / max(1, session.prompt_tokens))
            gauge = bar(share, 5) + " " if width >= 19 else ""
            return Content.assemble(("◐ ", ACCENT), "prefill ", gauge, text.percent(share))
        case "queued", _:
            return Content(f"○ queued {waited}")
        case "paused", _ if session.paused_for_memory:
            return Content.styled("‖ no memory", WARNING)
        case "paused", _:
            return Content(f"‖ paused {waited}")
        case _, "error":
            return Content.styled("✗ failed", ERROR)
        case _, "cancelled":
            return Content.styled("· cancelled", MUTED)
    return Content.styled(f"· idle {waited}", MUTED)


def _first_token(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f}s" if seconds < 9.995 else f"{seconds:.0f}s"


def _drafts(session: SessionStatus) -> str:
    if session.draft_gain is None:
        return "-"
    accepted = text.percent(session.accepted_tokens / session.drafted_tokens)
    return f"{accepted} {session.draft_gain:.{int(session.draft_gain < 9.95)}f}x"


class SessionTable(ScrollPane):
    """The table of sessions."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.filter = ""
        self._chosen: str | None = None
        self.awaited: str | None = None  # an agent whose row takes the cursor
        self._following = True  # until a key moves it, the cursor goes where the work is

    @property
    def sessions(self) -> list[SessionStatus]:
        wanted = self.filter.casefold()
        return [
            session
            for session in self.frame.snapshot.sessions
            if wanted in f"{session.agent} {session.name} {session.model}".casefold()
        ]

    @property
    def selected(self) -> SessionStatus | None:
        return next((session for session in self.sessions if session.id == self._chosen), None)

    def move(self, lines: int) -> None:
        if (selected := self.selected) is not None:
            sessions = self.sessions
            index = max(0, min(sessions.index(selected) + lines, len(sessions) - 1))
            self._chosen, self._following = sessions[index].id, False

    def select(self, frame: Frame) -> None:
        """Put the cursor on one of `frame`'s sessions."""
        self.frame = frame
        selected, sessions = self.selected, self.sessions
        if new := next((s for s in sessions if s.agent == self.awaited), None):
            self._chosen, self._following, self.awaited = new.id, False, None
        elif selected is None or (self._following and selected.state == "resting"):
            busy = next((session for session in sessions if session.state != "resting"), None)
            if best := busy or max(sessions, key=lambda session: session.since, default=None):
                self._chosen = best.id

    def caption(self) -> tuple[str, str]:
        title = f"Sessions /{text.one_line(self.filter)}" if self.filter else "Sessions"
        snapshot = self.frame.snapshot
        if not snapshot.sessions:
            return title, ""
        return title, text.joined(wording.session_counts(snapshot), self.position)

    def lines(self, width: int, height: int) -> Sequence[Line]:
        if not self.frame.snapshot.sessions:
            lines = empty_state(self.frame, width)
            return ["", *lines] if len(lines) < height else lines
        sessions, selected, rows = self.sessions, self.selected, max(1, height - 1)
        if selected is None:
            return ["", "No session matches the filter. Press esc to clear it."]
        index = sessions.index(selected)
        self.top = min(max(self.top, index - rows + 1), index)
        shown = sessions[self.window(len(sessions), rows)]
        columns = _columns(width, drafts=any(session.drafted_tokens for session in sessions))
        history = max(1, columns[-1].width)
        top = max((speed for s in shown for speed in s.speeds[-history:]), default=0.0)
        return [heading(columns), *(self._row(s, columns, top, s is selected) for s in shown)]

    def _row(self, session: SessionStatus, columns: list[Column], top: float, on: bool) -> Content:
        speed = session.tokens_per_second
        cells: list[Line] = [
            Content.assemble(("\u203a " if on else "  ", ACCENT), wording.session_name(session)),
            _state(session, self.frame.snapshot.time, columns[1].width),
            text.tokens(session.context_tokens),
            wording.cached_share(session),
            text.short_size(session.own_bytes),
            text.short_size(session.shared_bytes),
            _first_token(session.time_to_first_token),
            text.rate(speed) if speed else "-",
            _drafts(session),
            Content.styled(text.sparkline(session.speeds, top, columns[-1].width), ACCENT),
        ]
        line = row(columns, cells)
        return line.stylize(SELECTED) if on else line
