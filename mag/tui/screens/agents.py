"""Coding agents on the machine that shows the workbench, and whether they use mag."""

from collections.abc import Iterable, Sequence
from typing import ClassVar
from urllib.parse import urlsplit

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget

from mag.settings import Settings
from mag.tui import text, wording
from mag.tui.frame import AgentStatus, Connect, Disconnect
from mag.tui.screens.dialogs import Confirm
from mag.tui.screens.view import View
from mag.tui.widgets.pane import ACCENT, MUTED, WARNING, Column, Line, Pane, labelled, spare, wrap
from mag.tui.widgets.rows import Rows


class Agents(Rows):
    """The table of coding agents."""

    def keys(self) -> list[str]:
        return [agent.name for agent in self.frame.page.agents or ()]

    @property
    def agent(self) -> AgentStatus | None:
        return next((a for a in self.frame.page.agents or () if a.name == self.chosen), None)

    def caption(self) -> tuple[str, str]:
        return "Agents", text.joined("on this machine", self.position)

    def lines(self, width: int, height: int) -> Sequence[Line]:
        columns = [
            Column("  AGENT", 14, "left"),
            Column("INSTALLED", 9, "left"),
            Column("SETTINGS", 11, "left"),
            Column("SESSIONS", 8),
            Column("CONTEXT", spare(width, 14, 9, 11, 8), "left"),
        ]
        model, cells = wording.chat_model(self.frame.snapshot), dict[str, Sequence[Line]]()
        for agent in self.frame.page.agents or ():
            needs = Content.styled(f"needs {text.tokens(agent.least_context)}", MUTED)
            if model and 0 < model.context < agent.least_context:
                has = text.tokens(model.context)
                needs = Content.styled(f"{needs.plain}, gets {has}", WARNING)
            cells[agent.name] = [
                agent.name,
                "yes" if agent.installed else Content.styled("no", MUTED),
                Content.assemble(("● ", ACCENT), "connected") if agent.edited else "-",
                str(sum(s.agent == agent.name for s in self.frame.snapshot.sessions) or "-"),
                needs,
            ]
        return self.table(columns, cells, height)


class Directions(Pane):
    """The pane that says how to use the chosen agent with mag."""

    agents: Agents

    def caption(self) -> tuple[str, str]:
        return self.agents.chosen or "Directions", ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        if (agent := self.agents.agent) is None:
            return []
        url = self.frame.endpoint.removesuffix("/v1")
        address, where = urlsplit(url), f" --url {url}"
        if address.hostname == Settings.host and address.port:
            where = "" if address.port == Settings.port else f" --port {address.port}"
        lasting = "Press enter to make mag its default. Its settings are backed up."
        steps = {
            "install": "" if agent.installed else agent.install,
            "run once": f"mag launch {agent.name}{where}",
            "connected": ", ".join(agent.edited),
            "for good": "" if agent.edited else lasting,
            "elsewhere": f"mag connect {agent.name}{where} --print",
            "any other": f"OpenAI's API at {url}/v1, Anthropic's at {url}",
        }
        return [
            line
            for label, step in steps.items()
            if step
            for line in labelled(label, wrap(text.one_line(step), width - 11), 11)
        ]


class AgentsScreen(View):
    """The screen that connects and disconnects coding agents."""

    NAME, TOPIC = "agents", "agents"
    LEGEND = (
        ("run once", "Starts the agent against mag, and leaves its settings alone"),
        ("elsewhere", "Prints settings and an ssh tunnel for another machine"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "connect", "connect", key_display="enter", tooltip="Connect the agent"),
        Binding("u", "disconnect", "disconnect", tooltip="Take mag out of its settings"),
    ]

    def panes(self) -> Iterable[Widget]:
        self._agents, directions = Agents(self.frame, "first"), Directions(self.frame, "last")
        directions.agents = self._agents
        yield from (self._agents, directions)

    def actions(self) -> set[str]:
        if (agent := self._agents.agent) is None:
            return set()
        offers = {"move": True, "connect": self.frame.snapshot.models, "disconnect": agent.edited}
        return {action for action, offered in offers.items() if offered}

    def action_connect(self) -> None:
        if name := self._agents.chosen:
            effect = "That edits its settings, and u undoes it."
            self.app.push_screen(
                Confirm(f"Make mag the default of {name}?", effect, "connect"),
                lambda agreed: self.send(Connect(name)) if agreed else None,
            )

    def action_disconnect(self) -> None:
        if name := self._agents.chosen:
            self.send(Disconnect(name))
