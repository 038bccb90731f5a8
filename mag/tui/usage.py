"""Past requests as cells and plots, for `mag usage` and the workbench alike."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from mag.history.report import By, Sums
from mag.tui import text

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_NAMELESS = {"person": "(no key)", "agent": "(unnamed)", "model": "(none)", "day": ""}
_MISSES = {
    "differs": "changed prompt",
    "first_turn": "first turn",
    "unloaded": "model unloaded",
    "no_snapshot": "no snapshot",
    "cut_off": "cut off",
    "disk": "disk fault",
    "off": "cache off",
}


def count(value: float) -> str:
    """950, 48.2k, 130M"""
    for power, unit in enumerate(("", "k", "M")):
        if (scaled := value / 1000**power) < 999.5:
            return f"{scaled:.{int(bool(unit) and scaled < 99.95)}f}{unit}"
    return f"{value / 1e9:.1f}G"


def seconds(value: float) -> str:
    """0.02s, 12s, 4m"""
    return text.seconds(value) if value < 99.5 else text.duration(value)


def energy(joules: float) -> str:
    """0.42 Wh, 1.30 kWh"""
    hours = joules / 3600
    value, unit = (hours, "Wh") if hours < 999.5 else (hours / 1000, "kWh")
    return f"{value:.{(value < 9.995) + (value < 99.95)}f} {unit}"


class UsageMeasure(NamedTuple):
    """A figure of some requests."""

    title: str  # of its column
    noun: str
    value: Callable[[Sums], float | None]
    spell: Callable[[float], str]

    def cell(self, sums: Sums) -> str:
        return "-" if (value := self.value(sums)) is None else self.spell(value)


REQUESTS = UsageMeasure("REQS", "requests", lambda s: s.requests, count)
FAILED = UsageMeasure("FAILED", "failed", lambda s: s.failed or None, count)
REFUSED = UsageMeasure("REFUSED", "refused", lambda s: s.refused or None, count)
PROMPT = UsageMeasure("IN", "tokens in", lambda s: s.prompt_tokens, count)
CACHED = UsageMeasure("CACHED", "cache share", lambda s: s.cache_share, text.percent)
OUTPUT = UsageMeasure("OUT", "tokens out", lambda s: s.output_tokens, count)
WAIT = UsageMeasure("WAIT", "mean wait", lambda s: s.mean_wait_seconds, seconds)
LONGEST = UsageMeasure("LONGEST", "longest wait", lambda s: s.longest_wait_seconds, seconds)
ENERGY = UsageMeasure("ENERGY", "energy", lambda s: s.joules, energy)


def columns(total: Sums) -> list[UsageMeasure]:
    """Without those that no request has a figure for."""
    every = (REQUESTS, FAILED, REFUSED, PROMPT, CACHED, OUTPUT, WAIT, LONGEST, ENERGY)
    return [measure for measure in every if measure.value(total) is not None]


def plotted(total: Sums) -> list[UsageMeasure]:
    every = (PROMPT, OUTPUT, CACHED, WAIT, ENERGY)
    return [measure for measure in every if measure.value(total) is not None]


def name(by: By, sums: Sums) -> str:
    return text.one_line(sums.name) or _NAMELESS[by]


def time_split(sums: Sums) -> str:
    """queue 2% · load 1% · prefill 30% · decode 67%"""
    parts = {
        "queue": sums.queue_seconds,
        "load": sums.load_seconds,
        "prefill": sums.prefill_seconds,
        "decode": sums.decode_seconds,
    }
    whole = sum(parts.values())
    return text.joined(*(f"{part} {spent / whole:.0%}" for part, spent in parts.items() if whole))


def misses(sums: Sums) -> str:
    """changed prompt 40 · evicted 3"""
    causes = sums.misses.items()
    return text.joined(*(f"{_MISSES.get(c) or text.one_line(c)} {n:,}" for c, n in causes))


def every_day(days: Sequence[Sums], most: int) -> list[Sums]:
    """The latest days up to the last with a request, and none left out."""
    if not days:
        return []
    known = {date.fromisoformat(day.name): day for day in days}
    last, length = max(known), min(most, (max(known) - min(known)).days + 1)
    dates = (last - timedelta(back) for back in reversed(range(length)))
    return [known.get(each) or Sums(each.isoformat()) for each in dates]


def top(measure: UsageMeasure, rows: Sequence[Sums]) -> float:
    """The end of a plot's scale, which begins at zero."""
    return 1.0 if measure is CACHED else max((measure.value(s) or 0 for s in rows), default=0)


def bar(measure: UsageMeasure, sums: Sums, scale: float, width: int) -> str:
    value = measure.value(sums)
    return "■" * max(1, round(width * value / scale)) if value and width > 0 else ""


def chart(measure: UsageMeasure, days: Sequence[Sums], width: int, height: int) -> list[str]:
    """A column for each day, top line first. What is above zero always shows."""
    scale, pitch = top(measure, days), max(1, min(6, width // max(1, len(days))))
    values = (measure.value(day) for day in days)
    levels = [max(1, round(8 * height * value / scale)) if value else 0 for value in values]
    return [
        "".join(
            (_EIGHTHS[min(8, max(0, level - 8 * line))] * max(1, pitch - 1)).ljust(pitch)
            for level in levels
        )
        for line in reversed(range(height))
    ]
