"""Figures and untrusted strings as short, harmless text."""

import logging
import re
from collections.abc import Sequence

from mag.errors import cause_of

MISSING = "n/a"

_LEVELS = " ▁▂▃▄▅▆▇"  # no full block, which would join the row above
# Controls but tab and newline, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """`text` with each control code shown as a symbol, so that a terminal obeys none of it."""

    def symbol(match: re.Match[str]) -> str:
        code = ord(match[0])
        return "" if code == ord("\r") else chr(0x2400 + code) if code < 0x20 else "\ufffd"

    return _UNSAFE.sub(symbol, text)


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def logged(record: logging.LogRecord) -> str:
    """Its message and its exception, without the traceback."""
    fault = record.exc_info[1] if record.exc_info else None
    return f"{record.getMessage()}: {cause_of(fault)}" if fault else record.getMessage()


def _scaled(size: float) -> tuple[int, str]:
    for power, unit in enumerate(("B", "KiB", "MiB", "GiB")):
        if size < 999.5 * 1024**power:
            return 1024**power, unit
    return 1024**4, "TiB"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 or value == int(value) else f"{value:.1f}"


def size(count: int | None) -> str:
    """20.6 GiB"""
    if count is None:
        return MISSING
    scale, unit = _scaled(count)
    return f"{_digits(count / scale)} {unit}"


def short_size(count: int) -> str:
    """650M"""
    scale, unit = _scaled(count)
    return f"{_digits(count / scale)}{unit[0]}" if count else "-"


def size_of(used: int | None, total: int | None) -> str:
    """28.3/31.8 GiB"""
    if used is None or total is None:
        return MISSING
    scale, unit = _scaled(total)
    return f"{_digits(used / scale)}/{_digits(total / scale)} {unit}"


def tokens(count: int) -> str:
    """48.2k"""
    return str(count) if count < 1000 else f"{count / 1000:.{int(count < 99_950)}f}k"


def rate(per_second: float) -> str:
    return f"{per_second:,.{int(per_second < 99.95)}f}"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.0%}"


def duration(seconds: float) -> str:
    """8s, 4m, 2h14m, 3d2h"""
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m" if minutes else f"{seconds}s"


def seconds(value: float | None) -> str:
    """0.18s, 12s"""
    if value is None:
        return "-"
    return f"{value:.2f}s" if value < 9.995 else f"{value:.0f}s"


def microseconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f} µs" if value < 999.95 else f"{value / 1000:.2f} ms"


def bandwidth(per_second: float | None) -> str:
    """In decimal units, as makers state it."""
    if per_second is None:
        return MISSING
    return f"{rate(per_second / 1e9)} GB/s" if per_second >= 1e9 else f"{per_second / 1e6:.0f} MB/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)


def sparkline(values: Sequence[float], top: float, width: int) -> str:
    """The latest values, from zero to `top`, so that rows compare and jitter stays small."""
    recent = values[-width:] if width > 0 else ()
    levels = (min(7, max(1, round(7 * value / top))) if value > 0 else 0 for value in recent)
    return "".join(_LEVELS[level] for level in levels).rjust(width)
