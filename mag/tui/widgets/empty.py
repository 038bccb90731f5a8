"""What a pane says while it has nothing to show: what is happening, and what to do next."""

from textual.content import Content

from mag.tui import text, wording
from mag.tui.frame import Frame
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED, Line, Pane, bar, wrap


class Closed(Pane):
    """What stands in for a screen that is the owner's alone."""

    def __init__(self, frame: Frame, screen: str) -> None:
        super().__init__(frame, "first last")
        self._title = screen.title()

    def caption(self) -> tuple[str, str]:
        return self._title, ""

    def lines(self, width: int, height: int) -> list[Line]:
        holder = f"You are attached with the key of {text.one_line(self.frame.person)}."
        return ["", "This screen is for the server's owner.", *wrap(holder, width, MUTED)]


def _press(key: str, purpose: str) -> Content:
    return Content.assemble("Press ", (key, f"bold {ACCENT}"), f" to {purpose}.")


def _offer() -> list[Line]:
    from mag.library import STARTER  # slow to import, and the first frame has no use for it

    return [
        _press("d", f"download {STARTER}"),
        Content.styled("It is a small one to start with.", MUTED),
        "",
        _press("5", "choose another, by its Hugging Face id or its path"),
    ]


def empty_state(frame: Frame, width: int) -> list[Line]:
    snapshot = frame.snapshot
    model = wording.busy_model(snapshot) or wording.default_model(snapshot)
    if snapshot.health == "failed":
        return [*wrap(f"✗ The engine failed: {text.one_line(snapshot.error or '')}", width, ERROR)]
    if not frame.endpoint:
        return [Content.styled("Starting the server…", MUTED)]
    if frame.person and (model is None or model.state == "failed" or model.task != "generate"):
        return ["This server has no chat model that works. Its owner can load one."]
    if model is None:
        return [
            Content.styled("There is no model on this machine yet.", "bold"),
            "",
            *_offer(),
        ]
    name = text.one_line(model.id)
    if model.state == "failed":
        error = wrap(f"✗ {text.one_line(model.error or name)}", width, ERROR)
        return [*error, "", _press("l", f"try {name} again, or 5 to choose another")]
    if model.state in wording.BUSY_STATES:
        share = wording.fraction(model.progress)
        figures = text.joined(text.percent(share) if share else None, wording.progress(model))
        return [
            Content.styled(f"{model.state.capitalize()} {name}", "bold"),
            "",
            Content.assemble(bar(share, min(48, width // 2)), "  ", figures),
        ]
    if model.task != "generate":
        route = f"{frame.endpoint}/{'embeddings' if model.task == 'embed' else 'rerank'}"
        answers = Content.assemble(f"{name} answers at ", (route, ACCENT))
        return [answers, "", _press("5", "choose a chat model to serve beside it")]
    key = ' -H "Authorization: Bearer $MAG_API_KEY"' if frame.api_key else ""
    curl = [
        f"curl {frame.endpoint}/chat/completions \\",
        f'  -H "Content-Type: application/json"{key} \\',
        """  -d '{"messages": [{"role": "user", "content": "Hello"}]}'""",
    ]
    lines: list[Line] = [
        Content.assemble(
            "No sessions yet. Point an agent at ", (frame.endpoint, ACCENT), ", or try:"
        ),
        "",
        *(Content.styled(f"  {line}", MUTED) for line in curl),
    ]
    if model.state == "unloaded" and not frame.person:
        return [*lines, "", _press("l", "load the model now; a request loads it too")]
    return [*lines, "", _press("9", "chat with the model"), _press("6", "connect a coding agent")]
