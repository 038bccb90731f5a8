"""Where the user gets packages from, as the settings of pip and of uv say."""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bootstrap import CLONE, COMMAND, InstallError

PYPI = "https://pypi.org/simple"


def pip_settings() -> dict[str, str]:
    """What `pip install` would go by, such as `index-url`. It works before there is a pip."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _pip_files():
        with _naming(path):
            parser.read(path, encoding="utf-8-sig")
    sections = [parser[name] for name in ("global", "install") if name in parser]
    variables = {name[4:]: value for name, value in os.environ.items() if name.startswith("PIP_")}
    return {
        name.lower().replace("_", "-"): value
        for settings in (*sections, variables)
        for name, value in settings.items()
        if value
    }


def main_index() -> str | None:
    """`None` where the user allows no index."""
    settings = pip_settings()
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        return None
    return settings.get("index-url", PYPI).rstrip("/")


def uv_settings_for_pip() -> dict[str, str]:
    """uv's indexes as pip's variables, for a user who has told only uv of them."""
    if main_index() != PYPI:
        return {}
    settings, variable = _uv_settings(), os.environ.get
    listed = settings.get("index", [])
    defaults = [variable("UV_DEFAULT_INDEX"), variable("UV_INDEX_URL")]
    defaults += [index["url"] for index in listed if index.get("default")]
    defaults += [settings.get("index-url")]
    extras = f"{variable('UV_INDEX', '')} {variable('UV_EXTRA_INDEX_URL', '')}".split()
    extras += [i["url"] for i in listed if not (i.get("default") or i.get("explicit"))]
    extras += settings.get("extra-index-url", [])
    links = variable("UV_FIND_LINKS", "").replace(",", " ").split() + settings.get("find-links", [])
    found = {
        "index-url": _unnamed(next(filter(None, defaults), "")),
        "extra-index-url": " ".join(map(_unnamed, extras)),
        "find-links": " ".join(links),
        "no-index": "1" if settings.get("no-index") else "",
    }
    own = pip_settings()
    return {
        f"PIP_{name.upper().replace('-', '_')}": value
        for name, value in found.items()
        if value and name not in own
    }


def _unnamed(index: str) -> str:
    """uv's variables take `name=URL`."""
    name, equals, url = index.partition("=")
    return url if equals and "/" not in name else index


def _uv_settings() -> dict[str, Any]:
    import tomllib

    named = os.environ.get("UV_CONFIG_FILE")
    usual = [*(folder / "uv/uv.toml" for folder in _config_folders()), CLONE / "uv.toml"]
    settings: dict[str, Any] = {}
    for path in filter(Path.is_file, [Path(named)] if named else usual):
        with _naming(path):
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        settings.update(table, **table.get("pip", {}))
    return settings


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The parser's own message is left out, since it may quote a line with a password."""
    try:
        yield
    except (OSError, ValueError, configparser.Error):
        raise InstallError(f"{path} cannot be read, and must be mended first", COMMAND) from None


def _pip_files() -> list[Path]:
    """Those that come later prevail."""
    named, name = os.environ.get("PIP_CONFIG_FILE"), "pip.ini" if os.name == "nt" else "pip.conf"
    if named == os.devnull:
        return []
    *shared, own = _config_folders()
    files = [*(folder / "pip" / name for folder in shared), Path("/etc", name)]
    files += [Path.home() / ".pip" / name, own / "pip" / name]
    files += [Path.home() / "Library/Application Support/pip" / name, Path(sys.prefix, name)]
    return [*files, Path(named)] if named else files


def _config_folders() -> list[Path]:
    """The system's, and last the user's."""
    if os.name == "nt":
        return [Path(os.environ.get(name, "")) for name in ("PROGRAMDATA", "APPDATA")]
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    own = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [Path("/etc"), *map(Path, shared), Path(own)]
