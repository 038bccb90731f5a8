"""The `[models.NAME]` tables of config.toml."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mag.errors import quoted
from mag.settings import parsers
from mag.settings.parsers import Parser
from mag.settings.toml_file import SettingError

OWN_SETTINGS = ("context", "kv", "quantize", "draft", "idle", "tune")  # the rest are the server's
_SAMPLING: Mapping[str, Parser] = {
    "temperature": parsers.between(0, 100),
    "top_k": parsers.whole(0, 2**31 - 1),
    "top_p": parsers.between(0, 1),
    "min_p": parsers.between(0, 1),
    "repetition_penalty": parsers.between(1e-4, 100),
    "presence_penalty": parsers.between(-2, 2),
    "frequency_penalty": parsers.between(-2, 2),
}
_KEYS = ("model", "adapter", "aliases", "pin", *OWN_SETTINGS, *_SAMPLING)
_LONGEST_NAME = 200
MOST_ADAPTERS = 16  # over one base. A step with any of them multiplies by all


@dataclass(frozen=True, eq=False)
class ModelTable:
    """A model under a name of its owner's choice."""

    name: str
    model: str  # as on the command line
    adapter: Path | None = None
    aliases: tuple[str, ...] = ()  # patterns, as in a shell
    pin: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # of OWN_SETTINGS
    sampling: Mapping[str, float] = field(default_factory=dict)
    leader: str = ""  # the name of the table whose weights and settings it has; often its own


def find_table(name: str, tables: tuple[ModelTable, ...]) -> ModelTable | None:
    return next((table for table in tables if table.name.casefold() == name.casefold()), None)


def read_tables(path: Path, raw: object, known: Mapping[str, Parser]) -> tuple[ModelTable, ...]:
    """`known` has every setting's parser."""
    if not isinstance(raw, dict) or not all(isinstance(each, dict) for each in raw.values()):
        raise SettingError(f'{path}: give each model a table, as [models.NAME] and model = "..."')
    tables = tuple(_table(path, name, values, known) for name, values in raw.items())
    taken: dict[str, str] = {}
    for table in tables:
        for name in dict.fromkeys(map(str.casefold, (table.name, *table.aliases))):
            if (other := taken.setdefault(name, table.name)) != table.name:
                both = f"[models.{other}] and [models.{table.name}]"
                raise SettingError(f"{path}: {both} both answer to {quoted(name)}")
    return _grouped(path, tables)


def _table(
    path: Path, name: str, raw: Mapping[str, object], known: Mapping[str, Parser]
) -> ModelTable:
    if not _is_name(name):
        raise SettingError(f"{path}: {quoted(name)} cannot be a model's name")
    where, values = f"{path}: [models.{name}]", dict[str, Any]()
    for spelling, value in raw.items():
        if (key := spelling.lower().replace("-", "_")) in values:
            raise SettingError(f"{where} sets {key} twice")
        if key not in _KEYS:
            raise SettingError(f"{where} {_misplaced(name, spelling, value, key in known)}")
        parse: Callable[[str], Any] = parsers.switch if key == "pin" else _text
        parse = _SAMPLING.get(key) or known.get(key) or parse
        listed = value if key == "aliases" and isinstance(value, list) else [value]
        parsed = [parsers.checked(parse, each, f"{where} {spelling}") for each in listed]
        values[key] = tuple(parsed) if key == "aliases" else parsed[0]
    for key in {"model", "draft"} & values.keys():
        if os.path.exists(beside := path.parent / values[key]) and "/" in values[key]:  # noqa: PTH110
            values[key] = str(beside)
    return ModelTable(
        name,
        os.path.expanduser(values.get("model", name)),  # noqa: PTH111 (unlike Path's, it never raises)
        path.parent / os.path.expanduser(values["adapter"]) if "adapter" in values else None,  # noqa: PTH111
        values.get("aliases", ()),
        values.get("pin", False),
        {key: values[key] for key in OWN_SETTINGS if key in values},
        {key: values[key] for key in _SAMPLING if key in values},
    )


def _is_name(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_NAME and text.isprintable() and text == text.strip()


def _text(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("a name or a path")
    return text


def _misplaced(name: str, key: str, value: object, is_setting: bool) -> str:
    if isinstance(value, dict):
        fix = f'a name with a dot needs quotes, as [models."{name}.{key}"]'
        return f"has a table {quoted(key)} in it: {fix}" if _is_name(key) else "has a table in it"
    if is_setting:
        return f"cannot set {key}, which is the whole server's: move it above the first table"
    near = difflib.get_close_matches(key, _KEYS, 1)
    hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(_KEYS)}"
    return f"has no key {quoted(key)}; {hint}"


def _grouped(path: Path, tables: tuple[ModelTable, ...]) -> tuple[ModelTable, ...]:
    """A table shares the weights of the first of its model that has all of its settings."""
    leaders: list[ModelTable] = []
    done: dict[str, ModelTable] = {}

    def parent(table: ModelTable) -> ModelTable | None:
        return other if (other := find_table(table.model, tables)) is not table else None

    for table in sorted(tables, key=lambda each: (bool(parent(each)), bool(each.adapter))):
        rivals = [leader for leader in leaders if leader.model == table.model]
        if named := parent(table):
            if parent(named) or named.adapter:
                problem = f"[models.{table.name}] cannot build on [models.{named.name}]"
                raise SettingError(f"{path}: {problem}: name a model that has no adapter")
            rivals = [done[done[named.name].leader]]
            table = replace(table, model=named.model)
        leader = next((r for r in rivals if table.settings.items() <= r.settings.items()), None)
        if rivals and not leader and (table.adapter or named):
            key = next(
                k for k, v in table.settings.items() if (k, v) not in rivals[0].settings.items()
            )
            raise SettingError(
                f"{path}: [models.{table.name}] shares the weights of [models.{rivals[0].name}], "
                f"and so its {key}: set {key} there"
            )
        done[table.name] = replace(table, leader=(leader or table).name)
        leaders += [done[table.name]] * (leader is None)
    for leader in leaders:
        if sum(t.leader == leader.name and bool(t.adapter) for t in done.values()) > MOST_ADAPTERS:
            raise SettingError(f"{path}: {leader.model} may have at most {MOST_ADAPTERS} adapters")
    return tuple(done[table.name] for table in tables)
