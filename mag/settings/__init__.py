"""Settings: flags, then `MAG_*` variables, then `config.toml`, then the defaults below.

A field of `Settings` is a flag, a variable and a key at once, and is declared nowhere else.
"""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from mag import paths
from mag.errors import quoted, short_line
from mag.kernels.backends import select
from mag.kernels.ir.weights import DEFAULT_KV
from mag.settings import parsers
from mag.settings.models import ModelTable, read_tables
from mag.settings.parsers import Parser, parse_size
from mag.settings.toml_file import SettingError, read_toml

__all__ = ["SPECS", "SettingError", "Settings", "config_file", "flag", "load", "parse_size"]

CONFIG_VERSION = 1
_DEVICES = select.device_forms()

Group = Literal["engine", "server"]


@dataclass(frozen=True)
class Spec:
    """A setting's group, parser and help."""

    group: Group
    parse: Parser
    metavar: str
    help: str


def _setting(default: Any, group: Group, parse: Parser, metavar: str, help: str) -> Any:
    return field(default=default, metadata={"spec": Spec(group, parse, metavar, help)})


@dataclass(frozen=True)
class Settings:
    """Every setting of mag, with its default."""

    device: str = _setting(
        "auto",
        "engine",
        parsers.device,
        "NAME",
        f"auto (default), {', '.join(_DEVICES[:-1])} or {_DEVICES[-1]}. "
        "A comma list splits the model.",
    )
    kv: str = _setting(
        DEFAULT_KV,
        "engine",
        parsers.choice("k8v4", "k8v8", "f16"),
        "TYPE",
        "Bits of cached keys and values: k8v8 (default), k8v4 or f16.",
    )
    quantize: str = _setting(
        "q8",
        "engine",
        parsers.choice("none", "q8", "q4"),
        "TYPE",
        "For 16-bit checkpoints: q8 (default), q4 or none.",
    )
    activations: str = _setting(
        "auto",
        "engine",
        parsers.choice("auto", "f16"),
        "TYPE",
        "auto (default) allows 8-bit activations; f16 forbids them.",
    )
    draft: str = _setting(
        "auto",
        "engine",
        parsers.draft,
        "NAME",
        "Speculative decoding: auto (default), off, suffix, mtp, or a model that drafts.",
    )
    context: int | None = _setting(
        None,
        "engine",
        parsers.or_auto(parsers.whole(2, 1 << 24)),
        "N",
        "Tokens of prompt and reply. Default: the model's own.",
    )
    memory: int | None = _setting(
        None,
        "engine",
        parsers.or_auto(parse_size),
        "SIZE",
        "Most to hold on the compute device, such as 8GiB. Default: what is free.",
    )
    ram: int | None = _setting(
        None,
        "engine",
        parsers.or_auto(parsers.size_or_off),
        "SIZE",
        "Most host memory beside a GPU, for cached prefixes and what the GPU cannot hold, or off.",
    )
    disk: int = _setting(
        16 << 30,
        "engine",
        parsers.size_or_off,
        "SIZE",
        "Most disk for saved prefixes, and for packed weights, or off. Default: 16GiB.",
    )
    host: str = _setting(
        "127.0.0.1",
        "server",
        parsers.matching(r"[\w.:%-]+", "an address or a host name, without a port"),
        "ADDRESS",
        "Where to listen. Default: 127.0.0.1.",
    )
    port: int = _setting(
        10100, "server", parsers.whole(0, 65535), "N", "The server's port. Default: 10100."
    )
    api_key: str | None = _setting(
        None,
        "server",
        parsers.matching(r"[!-~]+", "printable ASCII without spaces"),
        "KEY",
        "The key that a server asks for, or a client sends.",
    )
    allowed_hosts: tuple[str, ...] = _setting(
        (),
        "server",
        parsers.names,
        "NAMES",
        "Further host names that clients may use, with commas.",
    )
    upstream: str | None = _setting(
        None,
        "server",
        parsers.matching(r"https?://\S+", "a URL that starts with http:// or https://"),
        "URL",
        "Where requests for models that mag does not have go.",
    )
    response_store: int = _setting(
        1 << 30,
        "server",
        parsers.size_or_off,
        "SIZE",
        "Most disk for the Responses API's stored responses, or off. Default: 1GiB.",
    )
    share_cache: bool = _setting(
        False,
        "server",
        parsers.switch,
        "",
        "Let people get cache hits and drafts from each other's text. Default: off.",
    )
    history: int = _setting(
        90,
        "server",
        parsers.days_or_off,
        "DAYS",
        "Keep requests, without their text, for `mag usage` so long, or off. Default: 90.",
    )
    idle: float = _setting(
        900.0,
        "server",
        parsers.seconds,
        "SECONDS",
        "Unload an unused model after this; 0: never. Default: 900.",
    )
    tune: bool = _setting(
        True, "server", parsers.switch, "", "Tune kernels in idle time. Default: on."
    )
    replicas: int | None = _setting(
        None,
        "server",
        parsers.or_auto(parsers.whole(1, 1024)),
        "N",
        "Copies of the model that serve at once. Default: auto, at most one for each GPU.",
    )
    cluster: str | None = _setting(
        None,
        "server",
        parsers.matching(
            r"local|([\w.-]+|\[[\w:.]+\]):\d{1,5}",
            "local, or a Ray cluster's address with its port, such as 10.0.0.1:6379",
        ),
        "ADDRESS",
        "Serve on the Ray cluster at this address, or on a local one that mag starts.",
    )
    models: tuple[ModelTable, ...] = ()  # only config.toml has these


SPECS: Mapping[str, Spec] = {f.name: f.metadata["spec"] for f in fields(Settings) if f.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def config_file() -> Path:
    return paths.config_dir() / "config.toml"


def load(
    flags: Mapping[str, object] | None = None, spelling: Callable[[str], str] = flag
) -> Settings:
    """`flags` holds what was typed, by field name; `None` is unset. `spelling` is for errors."""
    values: dict[str, Any] = {}
    saved = _from_config(config_file())
    for name in SPECS:
        if (given := (flags or {}).get(name)) is not None:
            values[name] = _parse(name, given, spelling(name))
        elif variable := os.environ.get(f"MAG_{name.upper()}", "").strip():
            values[name] = _parse(name, variable, f"MAG_{name.upper()}")
    tables = tuple(
        replace(table, settings={k: v for k, v in table.settings.items() if k not in values})
        for table in saved.get("models", ())
    )
    return replace(Settings(**saved | values), models=tables)


def _parse(name: str, value: object, origin: str) -> Any:
    if isinstance(value, list) and SPECS[name].parse is parsers.names:
        value = ",".join(parsers.checked(str, each, origin) for each in value)
    return parsers.checked(SPECS[name].parse, value, origin, secret=name == "api_key")


def _from_config(path: Path) -> dict[str, Any]:
    table = read_toml(path)
    if (version := table.pop("version", CONFIG_VERSION)) not in (
        CONFIG_VERSION,
        str(CONFIG_VERSION),
    ):
        raise SettingError(
            f"{path} has version {quoted(version)}, and this mag reads {CONFIG_VERSION}"
        )
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if key == "models":
            values[key] = read_tables(path, value, {n: spec.parse for n, spec in SPECS.items()})
            continue
        if name not in SPECS:
            if isinstance(value, dict):
                own = "a model's own go under [models.NAME]"
                raise SettingError(
                    f"{path}: settings go at the top level, not under [{short_line(key)}]; {own}"
                )
            near = difflib.get_close_matches(name, SPECS, 1)
            hint = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(SPECS)}"
            raise SettingError(f"{path}: there is no setting {quoted(key)}; {hint}")
        if name in values:
            raise SettingError(f"{path} sets {name} twice")
        values[name] = _parse(name, value, f"{path}: {key}")
    return values
