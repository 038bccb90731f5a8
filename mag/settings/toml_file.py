"""Reads a TOML file as people save it, or names what is wrong with it."""

import json
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from mag import paths
from mag.errors import MagError, short_line


class SettingError(MagError):
    """A flag, a variable or the config file is wrong."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise SettingError(f"cannot read {path}: {paths.trouble(error)}") from None

    try:
        text = content.decode(json.detect_encoding(content))  # as mag's JSON files are read
        # Lines pasted from a web page come with no-break spaces, which no value has a use for.
        text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        cause = f"{short_line(str(error))}; {_hint(text, error)}"
        raise SettingError(f"{path} is not valid TOML: {cause}") from None
    except RecursionError:
        raise SettingError(f"{path} has lists or tables that are nested too deep") from None
    except ValueError:  # Python's own limit, which tomllib passes on
        raise SettingError(f"{path} has a number with thousands of digits") from None


def _hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names a character that looks right or cannot be seen, and never the line: it may be a key."""
    at = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1] if at else ""
    if found == "\0":
        return "it holds zero bytes: save it as UTF-8"
    if re.search("hex value|Unescaped '\\\\'|Unicode scalar", str(error)):
        return r"a path with backslashes needs single quotes, as in 'C:\models'"
    if found.isascii() and (found.isprintable() or found.isspace()):
        return 'each line is like memory = "8GiB", and text and sizes need quotes'
    name = unicodedata.name(found, "control character").lower()
    return f"that is a {name} (U+{ord(found):04X}): type the line again in plain ASCII"
