"""The selected session's turn, with the end of its reply as it streams."""

import re
from functools import lru_cache

from textual.content import Content

from mag.engine.status.preview import OutputSpan
from mag.engine.status.snapshot import SessionStatus
from mag.tui import text, wording
from mag.tui.widgets.pane import ACCENT, MUTED, Line, Pane, labelled, wrap

_LABEL = 8  # columns
_TIGHT = 7  # rows up to which each fact gets one line
_ENDINGS = {"length": "reached its limit", "cancelled": "cancelled", "error": "failed"}
_STYLES = {"think": f"italic {MUTED}", "say": "", "tool": ACCENT}
_CALL_MARKUP = (  # of the two commonest syntaxes; any other shows as it was written
    (re.compile(r"<function=([^>\n]*)>"), r"\1"),
    (re.compile(r"<parameter=([^>\n]*)>\n?"), r"  \1: "),
    (re.compile(r"\n?</(?:parameter|function)>"), ""),
    (re.compile(r'\[?\{"name": "([^"\n]*)", "arguments": (.*?)(?:\}\]?\s*)?\Z', re.S), r"\1  \2"),
)


def _prompt(session: SessionStatus) -> str:
    total, cached = session.prompt_tokens, session.cached_tokens
    if session.state == "queued":
        return text.counted(total, "token")
    summary = f"{text.counted(total, 'token')}: {cached:,} from cache, {total - cached:,} new"
    if speed := session.prefill_tokens_per_second:
        summary += f", read at {text.rate(speed)} tok/s"
    return summary


def _time(session: SessionStatus) -> str:
    """Where the request's time has gone."""
    stages = {
        "queue": session.queue_seconds,
        "load": session.load_seconds,
        "prefill": session.prefill_seconds,
        "decode": session.decode_seconds,
    }
    return text.joined(*(f"{name} {text.seconds(s)}" for name, s in stages.items() if s >= 0.005))


def _miss(session: SessionStatus) -> str:
    return session.cache_miss and f"miss: {text.one_line(session.cache_miss)}"


def _drafts(session: SessionStatus) -> str:
    if session.draft_gain is None:
        return ""
    counts = f"{session.accepted_tokens:,} of {session.drafted_tokens:,} accepted"
    return text.joined(counts, f"{session.draft_gain:.1f}x the speed", session.drafter)


def _paragraphs(session: SessionStatus) -> list[tuple[str, int, str]]:
    """Each with its kind, and the number of its part."""
    paragraphs: list[tuple[str, int, str]] = []
    for n, part in enumerate(session.parts or [OutputSpan("say", 0, len(session.output))]):
        words = text.plain(session.output[part.start : part.end])
        for markup, shown in _CALL_MARKUP if part.kind == "tool" else ():
            words = markup.sub(shown, words)
        if words.strip():
            paragraphs += [(part.kind, n, line) for line in words.strip("\n").split("\n")]
    return paragraphs


@lru_cache(maxsize=256)
def _wrapped(paragraph: str, width: int, kind: str) -> list[Content]:
    return wrap(paragraph, width, _STYLES[kind]) or [Content()]


class Output(Pane):
    """The pane of the selected session's reply."""

    session: SessionStatus | None = None

    def caption(self) -> tuple[str, str]:
        if (session := self.session) is None:
            return "Output", ""
        ending = _ENDINGS.get(session.finish_reason or "", "ended")
        name, several = wording.session_name(session)[:40], len(self.frame.snapshot.models) > 1
        model = session.model.rpartition("/")[2][:24] if several else None
        return (
            text.one_line(text.joined(name, session.person[:24], model, f"turn {session.turn}")),
            text.joined(
                ending if session.state == "resting" else "following",
                text.counted(session.output_tokens, "token"),
            ),
        )

    def lines(self, width: int, height: int) -> list[Line]:
        if (session := self.session) is None:
            return [Content.styled("The selected session's reply streams here.", MUTED)]
        facts = {"prompt": _prompt, "cache": _miss, "time": _time, "drafts": _drafts}
        prompt: list[Content] = []
        for label, fact in facts.items():
            if (words := fact(session)) and not (label == "drafts" and len(prompt) + 3 > height):
                lines = wrap(words, width - _LABEL) if height > _TIGHT else [Content(words)]
                prompt += labelled(label, lines, _LABEL)
        room, cursor = max(1, height - len(prompt)), "▌" if session.state == "decode" else ""
        tail: list[tuple[str, int, Content]] = []
        for kind, part, paragraph in reversed(_paragraphs(session)):  # wrap only what shows
            lines = _wrapped(paragraph + ("" if tail else cursor), width - _LABEL, kind)
            tail[:0] = [(kind, part, line) for line in lines]
            if len(tail) >= room:
                break
        reply, before = list[Line](), None
        for kind, part, line in tail[-room:]:
            reply += labelled("" if part == before else kind, [line], _LABEL)
            before = part
        return [*prompt, *reply]
