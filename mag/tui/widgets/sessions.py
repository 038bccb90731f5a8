"""A row for each session. When rows move, the cursor stays on its session."""

from collections.abc import Sequence
from itertools import accumulate

from textual.content import Content
from textual.events import Click
from textual.message import Message

from mag.engine.status.snapshot import SessionStatus
from mag.tui import text, wording
from mag.tui.frame import Frame
from mag.tui.sorting import Order, sortable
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

_LONGEST_PERSON, _LEAST_AGENT = 16, 15


def _columns(width: int, *, drafts: bool, person: int, place: int) -> list[Column]:
    """`person` and `place`: the width of the longest name of each, where there are several."""
    people = bool(person)
    place = place and min(max(place, 7), 20 if width >= 92 else 14)
    rest = width - 10 * people - (place and place + 2)
    roomy, sizes = rest >= 92, rest >= (80 if people or place else 72)
    middle = [
        Column("PERSON", 8 * people, "left"),
        Column("DEVICE", place, "left"),
        Column("STATE", 19 if rest >= (106 if drafts else 92) else 13, "left"),
        Column("CONTEXT", 7),
        Column("CACHED", 6 if width >= 72 + 12 * bool(people and place) else 0),
        Column("OWN", 5 * sizes),
        Column("SHARED", 6 * sizes),
        Column("TTFT", 5 if roomy or (people and not place and width >= 72) else 0),
        Column("TOK/S", 5),
        Column("DRAFT", 9 if roomy and drafts else 0),
    ]
    room = spare(width, *(column.width for column in middle))
    if (more := min(person, _LONGEST_PERSON) - 8) > 0:  # of what agents' names can do without
        more = min(more, max(0, room - _LEAST_AGENT))
        middle[0], room = Column("PERSON", 8 + more, "left"), room - more
    name = min(24, max(13, room - 14)) if room >= 22 else room
    history = min(30, room - name - 2)
    return [Column("  AGENT", name, "left"), *middle, Column(f"LAST {history}s", history, "left")]


def _heading(columns: list[Column], order: Order) -> Content:
    """The sorted column's mark takes the gap beside its title."""
    line, mark = heading(columns), ("▼" if order.falling else "▲", ACCENT)
    for column, start in _starts(columns):
        if column.title.strip() == order.title:
            before = start + column.width - len(column.title) - 1
            at = start + len(column.title) if column.align == "left" else before
            return Content.assemble(line[:at], mark, line[at + 1 :])
    return line


def _starts(columns: list[Column]) -> list[tuple[Column, int]]:
    """Those that show, each with its offset."""
    shown = [column for column in columns if column.width > 0]
    return list(zip(shown, accumulate((c.width + 2 for c in shown), initial=0), strict=False))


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


def _place(session: SessionStatus, width: int) -> str:
    """It is cut at the front, since the names of boxes tend to differ at their ends."""
    place = wording.place(session.box, session.device) or "-"
    return place if len(place) <= width else "…" + place[len(place) - width + 1 :]


def _drafts(session: SessionStatus) -> str:
    if session.draft_gain is None:
        return "-"
    accepted = text.percent(session.accepted_tokens / session.drafted_tokens)
    return f"{accepted} {session.draft_gain:.{int(session.draft_gain < 9.95)}f}x"


class SessionTable(ScrollPane):
    """The table of sessions."""

    class Clicked(Message):
        """The mouse has changed the order or the selection."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.filter, self.order = "", Order()
        self._columns: list[Column] = []  # as last drawn
        self._chosen: str | None = None
        self.awaited: str | None = None  # an agent whose row takes the cursor
        self._following = True  # until a key moves it, the cursor goes where the work is

    @property
    def sessions(self) -> list[SessionStatus]:
        wanted = self.filter.casefold()
        return self.order.apply(
            s
            for s in self.frame.snapshot.sessions
            if wanted in f"{s.agent} {s.person} {s.name} {s.model} {s.box}/{s.device}".casefold()
        )

    @property
    def selected(self) -> SessionStatus | None:
        return next((session for session in self.sessions if session.id == self._chosen), None)

    def move(self, lines: int) -> None:
        if (selected := self.selected) is not None:
            sessions = self.sessions
            index = max(0, min(sessions.index(selected) + lines, len(sessions) - 1))
            self._chosen, self._following = sessions[index].id, False

    def sort_by_next(self) -> None:
        """Of the columns that show, the one to the right."""
        titles = [c.title.strip() for c, _ in _starts(self._columns) if sortable(c.title.strip())]
        index = titles.index(self.order.title) + 1 if self.order.title in titles else 0
        self.sort_by(titles[index % len(titles)] if titles else "STATE")

    def sort_by(self, title: str) -> None:
        """A cursor that nobody has moved goes to the top, or the table would open in its middle."""
        self.order = self.order.by(title)
        if self._following and (sessions := self.sessions):
            self._chosen = sessions[0].id

    def on_click(self, event: Click) -> None:
        """A title sorts, and a row takes the cursor."""
        sessions, index = self.sessions, self.top + event.y - 2  # below the border and the titles
        if event.y == 1:
            left = [c.title.strip() for c, start in _starts(self._columns) if start < event.x]
            if left and sortable(left[-1]):
                self.sort_by(left[-1])
        elif event.y > 1 and index < len(sessions):
            self._chosen, self._following = sessions[index].id, False
        self.post_message(self.Clicked())

    def select(self, frame: Frame) -> None:
        """Put the cursor on one of `frame`'s sessions."""
        self.frame = frame
        selected, sessions = self.selected, self.sessions
        if new := next((s for s in sessions if s.agent == self.awaited), None):
            self._chosen, self._following, self.awaited = new.id, False, None
        elif selected is None or (
            self._following and self.order == Order() and selected.state == "resting"
        ):
            busy = next((session for session in sessions if session.state != "resting"), None)
            if best := busy or max(sessions, key=lambda session: session.since, default=None):
                self._chosen = best.id

    def caption(self) -> tuple[str, str]:
        snapshot, person = self.frame.snapshot, self.frame.person
        title = f"Sessions of {person}" if person else "Sessions"
        title = text.one_line(f"{title} /{self.filter}" if self.filter else title)
        if not snapshot.sessions:
            return title, ""
        counts = wording.session_counts(snapshot)
        room = self.size.width - 8 - len(title) - len(self.position) - 3 * bool(self.position)
        return title, text.joined(counts if len(counts) <= room else None, self.position)

    def lines(self, width: int, height: int) -> Sequence[Line]:
        if not self.frame.snapshot.sessions:
            lines = empty_state(self.frame, width)
            return ["", *lines] if len(lines) < height else lines
        sessions, selected, rows = self.sessions, self.selected, max(1, height - 1)
        if selected is None:
            return ["", "No session matches the filter. Press esc to clear it."]
        index = sessions.index(selected)
        self.top = min(max(0 if self._following else self.top, index - rows + 1), index)
        shown = sessions[self.window(len(sessions), rows)]
        everyone = self.frame.snapshot.sessions
        people = {text.one_line(session.person) or "-" for session in everyone}
        others = any(session.person != self.frame.person for session in everyone)
        person = max(Content(name).cell_length for name in people) if others else 0
        drafts = any(session.drafted_tokens for session in sessions)
        devices = self.frame.snapshot.devices if wording.several(self.frame.snapshot) else ()
        place = max((len(wording.place(device.box, device.name)) for device in devices), default=0)
        columns = self._columns = _columns(width, drafts=drafts, person=person, place=place)
        history = max(1, columns[-1].width)
        top = max((speed for s in shown for speed in s.speeds[-history:]), default=0.0)
        drawn = (self._row(session, columns, top, session is selected) for session in shown)
        return [_heading(columns, self.order), *drawn]

    def _row(self, session: SessionStatus, columns: list[Column], top: float, on: bool) -> Content:
        speed = session.tokens_per_second
        cells: list[Line] = [
            Content.assemble(("\u203a " if on else "  ", ACCENT), wording.session_name(session)),
            text.one_line(session.person) or "-",
            _place(session, columns[2].width),
            _state(session, self.frame.snapshot.time, columns[3].width),
            text.tokens(session.context_tokens),
            wording.cached_share(session),
            text.short_size(session.own_bytes),
            text.short_size(session.shared_bytes),
            text.seconds(session.time_to_first_token),
            text.rate(speed) if speed else "-",
            _drafts(session),
            Content.styled(text.sparkline(session.speeds, top, columns[-1].width), ACCENT),
        ]
        line = row(columns, cells)
        return line.stylize(SELECTED) if on else line
