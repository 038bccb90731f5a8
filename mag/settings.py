"""Settings: flags, then `MAG_*` variables, then `config.toml`, then the defaults below.

A field of `Settings` is a flag, a variable and a key at once, and is declared nowhere else.
"""

import codecs
import difflib
import math
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from mag import paths
from mag.errors import MagError

CONFIG_VERSION = 1

Group = Literal["engine", "server"]
Parser = Callable[[str], object]  # raises ValueError with what it expected

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"


class SettingError(MagError):
    """A flag, a variable or the config file is wrong."""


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


def _size_or_off(text: str) -> int:
    if re.fullmatch(r"off|false|0\s*[kmgt]?i?b?", text.lower()):
        return 0
    try:
        return parse_size(text)
    except ValueError as error:
        raise ValueError(f"{error}, or off") from None


def _or_auto(parse: Parser) -> Parser:
    """Lets a flag take back a limit that the config file sets."""
    return lambda text: None if text.lower() == "auto" else parse(text)


def _seconds(text: str) -> float:
    match = re.fullmatch(rf"{_NUMBER}\s*([smh]?)", text.lower())
    if not match or not math.isfinite(float(match[1])):
        raise ValueError("seconds, such as 900 or 15m")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def _whole(least: int, most: int) -> Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _choice(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "on", "yes", "1")


def _device(text: str) -> str:
    names, gpu = re.sub(r"\s*,\s*", ",", text.lower()), r"cuda(:\d{1,3})?"
    if not re.fullmatch(rf"auto|cpu|mlx|(cpu,)?{gpu}(,{gpu})*|({gpu},)+cpu", names):
        raise ValueError("auto, cpu, mlx, cuda:N, or a list such as cuda:0,cuda:1 or cuda:0,cpu")
    return names


def _draft(text: str) -> str:
    if not text:
        raise ValueError("auto, off, suffix, mtp or a model")
    word = {"false": "off", "true": "auto"}.get(text.lower(), text.lower())
    return word if word in ("auto", "off", "suffix", "mtp") else text


def _matching(pattern: str, expected: str) -> Parser:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(expected)
        return text

    return parse


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


@dataclass(frozen=True)
class Spec:
    group: Group
    parse: Parser
    metavar: str
    help: str


def _setting(default: Any, group: Group, parse: Parser, metavar: str, help: str) -> Any:
    return field(default=default, metadata={"spec": Spec(group, parse, metavar, help)})


@dataclass(frozen=True)
class Settings:
    device: str = _setting(
        "auto",
        "engine",
        _device,
        "NAME",
        "auto (default), cpu, mlx or cuda:N. A comma list splits the model.",
    )
    kv: str = _setting(
        "k8v4",
        "engine",
        _choice("k8v4", "k8v8", "f16"),
        "TYPE",
        "Bits of cached keys and values: k8v4 (default), k8v8 or f16.",
    )
    quantize: str = _setting(
        "q8",
        "engine",
        _choice("none", "q8", "q4"),
        "TYPE",
        "For 16-bit checkpoints: q8 (default), q4 or none.",
    )
    activations: str = _setting(
        "auto",
        "engine",
        _choice("auto", "f16"),
        "TYPE",
        "auto (default) allows 8-bit activations; f16 forbids them.",
    )
    draft: str = _setting(
        "auto",
        "engine",
        _draft,
        "NAME",
        "Speculative decoding: auto (default), off, suffix, mtp, or a model that drafts.",
    )
    context: int | None = _setting(
        None,
        "engine",
        _or_auto(_whole(2, 1 << 24)),
        "N",
        "Tokens of prompt and reply. Default: the model's own.",
    )
    memory: int | None = _setting(
        None,
        "engine",
        _or_auto(parse_size),
        "SIZE",
        "Most to hold on the compute device, such as 8GiB. Default: what is free.",
    )
    ram: int | None = _setting(
        None,
        "engine",
        _or_auto(_size_or_off),
        "SIZE",
        "Most host memory beside a GPU, for cached prefixes and what the GPU cannot hold, or off.",
    )
    disk: int = _setting(
        16 << 30,
        "engine",
        _size_or_off,
        "SIZE",
        "Most disk for saved prefixes, or off. Default: 16GiB.",
    )
    host: str = _setting(
        "127.0.0.1",
        "server",
        _matching(r"[\w.:%-]+", "an address or a host name, without a port"),
        "ADDRESS",
        "Where to listen. Default: 127.0.0.1.",
    )
    port: int = _setting(
        10100, "server", _whole(0, 65535), "N", "The server's port. Default: 10100."
    )
    api_key: str | None = _setting(
        None,
        "server",
        _matching(r"[!-~]+", "printable ASCII without spaces"),
        "KEY",
        "The key that clients must send.",
    )
    allowed_hosts: tuple[str, ...] = _setting(
        (), "server", _names, "NAMES", "Further host names that clients may use, with commas."
    )
    upstream: str | None = _setting(
        None,
        "server",
        _matching(r"https?://\S+", "a URL that starts with http:// or https://"),
        "URL",
        "Where requests for models that mag does not have go.",
    )
    idle: float = _setting(
        900.0,
        "server",
        _seconds,
        "SECONDS",
        "Unload an unused model after this; 0: never. Default: 900.",
    )
    tune: bool = _setting(True, "server", _switch, "", "Tune kernels in idle time. Default: on.")


SPECS: Mapping[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def config_file() -> Path:
    return paths.config_dir() / "config.toml"


def load(flags: Mapping[str, object] | None = None) -> Settings:
    """`flags` holds what was typed, by field name. `None` there means not given."""
    values = _from_config(config_file())
    for name in SPECS:
        if (given := (flags or {}).get(name)) is not None:
            values[name] = _parse(name, given, flag(name))
        elif variable := os.environ.get(f"MAG_{name.upper()}", "").strip():
            values[name] = _parse(name, variable, f"MAG_{name.upper()}")
    return Settings(**values)


def _parse(name: str, value: object, origin: str) -> Any:
    if isinstance(value, list) and SPECS[name].parse is _names:
        value = ",".join(map(str, value))
    try:
        if not isinstance(value, str | int | float):
            raise ValueError("a single value")
        return SPECS[name].parse(str(value).strip())
    except ValueError as error:
        shown = "" if name == "api_key" else f", not {value!r:.60}"
        raise SettingError(f"{origin} must be {error}{shown}") from None


def _from_config(path: Path) -> dict[str, Any]:
    table = _read_toml(path)
    if str(version := table.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise SettingError(f"{path} has version {version!r}, and this mag reads {CONFIG_VERSION}")
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in SPECS:
            if isinstance(value, dict):
                raise SettingError(f"{path}: settings go at the top level, not under [{key}]")
            near = difflib.get_close_matches(name, SPECS, 1)
            hint = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(SPECS)}"
            raise SettingError(f"{path}: there is no setting {key!r}; {hint}")
        if name in values:
            raise SettingError(f"{path} sets {name} twice")
        values[name] = _parse(name, value, f"{path}: {key}")
    return values


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise SettingError(f"cannot read {path}: {paths.trouble(error)}") from None

    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
        # Lines pasted from a web page come with no-break spaces, which no value has a use for.
        text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}; {_hint(text, error)}") from None


def _hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names a character that looks right or cannot be seen, and never the line: it may be a key."""
    at = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1] if at else ""
    if found == "\0":
        return "it holds zero bytes: save it as UTF-8"
    if found.isascii() and (found.isprintable() or found.isspace()):
        return 'each line is like memory = "8GiB", and text and sizes need quotes'
    name = unicodedata.name(found, "control character").lower()
    return f"that is a {name} (U+{ord(found):04X}): type the line again in plain ASCII"
