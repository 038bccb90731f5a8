"""What the sessions pane says while it has no session: what is happening, and what to do next."""

from textual.content import Content

from mag.tui import text, wording
from mag.tui.frame import Frame
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED, Line, bar, wrap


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
    key = ' -H "Authorization: Bearer $MAG_API_KEY"' if frame.needs_key else ""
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
    if model.state == "unloaded":
        return [*lines, "", _press("l", "load the model now; a request loads it too")]
    return [*lines, "", _press("t", "try a prompt here"), _press("6", "connect a coding agent")]
