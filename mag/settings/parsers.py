"""From what was typed to a setting's value."""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

from mag.errors import quoted
from mag.kernels.backends import select
from mag.settings.toml_file import SettingError

Parser = Callable[[str], object]  # raises ValueError with what it expected

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"


def parse_size(text: str) -> int:
    """8GiB and 8G are binary, and 8GB is decimal. A bare number is bytes."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?b?)|(b?))", text.lower())
    if match:
        number, prefix, suffix, bytes_ = match.groups()
        base = 1000 if suffix == "b" else 1024
        size = float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0)
        # Nobody means 8 bytes by `--memory 8`, and guessing the unit would be worse.
        if 1 <= size < 2**63 and (prefix or bytes_ or size >= 1 << 20):
            return int(size)
    raise ValueError("a size with its unit, such as 8GiB or 512MiB")


def size_or_off(text: str) -> int:
    if re.fullmatch(r"off|false|0\s*[kmgt]?i?b?", text.lower()):
        return 0
    try:
        return parse_size(text)
    except ValueError as error:
        raise ValueError(f"{error}, or off") from None


def or_auto(parse: Parser) -> Parser:
    """Lets a flag take back a limit that the config file sets."""
    return lambda text: None if text.lower() == "auto" else parse(text)


def seconds(text: str) -> float:
    match = re.fullmatch(rf"{_NUMBER}\s*([smh]?)", text.lower())
    total = float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1) if match else math.inf
    if not math.isfinite(total):
        raise ValueError("seconds, such as 900 or 15m")
    return total


def days_or_off(text: str) -> int:
    if text.lower() in ("off", "false"):
        return 0
    if not (match := re.fullmatch(r"(\d{1,4})\s*(?:d|days?)?", text.lower())):
        raise ValueError("a number of days up to 9999, such as 90, or off")
    return int(match[1])


def between(least: float, most: float) -> Parser:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (number := float(text)) <= most:
                return number
        raise ValueError(f"a number from {least:g} to {most:g}")

    return parse


def checked(parse: Parser, value: object, origin: str, *, secret: bool = False) -> Any:
    """A flag's, a variable's or a key's value, or an error that begins with `origin`."""
    try:
        if not isinstance(value, str | int | float):
            raise ValueError("a single value")
        if isinstance(value, int) and value.bit_length() > 64:
            raise ValueError("smaller")
        return parse(str(value).strip())
    except ValueError as error:
        shown = "" if secret else f", not {quoted(value)}"
        raise SettingError(f"{origin} must be {error}{shown}") from None


def whole(least: int, most: int) -> Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def choice(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return text.lower()

    return parse


def switch(text: str) -> bool:
    if text.lower() not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "on", "yes", "1")


def device(text: str) -> str:
    listed = re.sub(r"\s*,\s*", ",", text.lower())
    if not select.is_valid(listed):
        forms = ", ".join(select.device_forms())
        raise ValueError(f"auto, {forms}, or a list such as cuda:0,cuda:1 or cuda:0,cpu")
    return listed


def draft(text: str) -> str:
    if not text:
        raise ValueError("auto, off, suffix, mtp or a model")
    word = {"false": "off", "true": "auto"}.get(text.lower(), text.lower())
    return word if word in ("auto", "off", "suffix", "mtp") else text


def matching(pattern: str, expected: str) -> Parser:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(expected)
        return text

    return parse


def names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())
