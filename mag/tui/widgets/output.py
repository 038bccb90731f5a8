"""The selected session's turn, with the end of its reply as it streams."""

from textual.content import Content

from mag.engine.snapshot import SessionStatus
from mag.tui import text, wording
from mag.tui.widgets.pane import MUTED, Line, Pane, wrap

_LABEL = 8  # columns
_ENDINGS = {"length": "reached its limit", "cancelled": "cancelled", "error": "failed"}


def _labelled(label: str, lines: list[Content]) -> list[Content]:
    return [
        Content.assemble((("" if n else label).ljust(_LABEL), MUTED), line)
        for n, line in enumerate(lines)
    ]


def _prompt(session: SessionStatus) -> str:
    total, cached = session.prompt_tokens, session.cached_tokens
    if session.state == "queued":
        return text.counted(total, "token")
    summary = f"{text.counted(total, 'token')}: {cached:,} from cache, {total - cached:,} new"
    if speed := session.prefill_tokens_per_second:
        summary += f", read at {text.rate(speed)} tok/s"
    if session.diverged_token is not None:
        message = session.diverged_message
        where = "" if message is None else f", in message {message + 1}"
        summary += f"\nIt left the previous prompt at token {session.diverged_token:,}{where}."
    return summary


class Output(Pane):
    session: SessionStatus | None = None

    def caption(self) -> tuple[str, str]:
        if (session := self.session) is None:
            return "Output", ""
        ending = _ENDINGS.get(session.finish_reason or "", "ended")
        return (
            text.joined(wording.session_name(session)[:40], f"turn {session.turn}"),
            text.joined(
                ending if session.state == "resting" else "following",
                text.counted(session.output_tokens, "token"),
            ),
        )

    def lines(self, width: int, height: int) -> list[Line]:
        if (session := self.session) is None:
            return [Content.styled("The selected session's reply streams here.", MUTED)]
        prompt = _labelled("prompt", wrap(_prompt(session), width - _LABEL))
        reply = text.plain(session.output).strip("\n") + ("▌" if session.state == "decode" else "")
        room = max(1, height - len(prompt))
        tail: list[Content] = []
        for paragraph in reversed(reply.split("\n") if reply else []):  # wrap only what shows
            tail[:0] = wrap(paragraph, width - _LABEL) or [Content()]
            if len(tail) >= room:
                break
        return [*prompt, *_labelled("reply", tail[-room:])]
