"""What a mistaken command line was meant to be."""

import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

from mag import settings
from mag.errors import MagError, quoted
from mag.settings.models import find_table

_ALIKE = 0.75
_ELSEWHERE = {  # other programs' commands, and what does their job in mag
    "show": "`mag models` describes the models, and `mag status` the server",
    "create": "name a model and its settings in a [models.NAME] table of config.toml",
    "cp": "give a model `aliases` in a [models.NAME] table of config.toml",
    "push": "mag uploads no models",
    "start": "did you mean `mag serve`?",
    "server": "did you mean `mag serve`?",
    "download": "did you mean `mag pull`?",
    "remove": "did you mean `mag rm`?",
    "delete": "did you mean `mag rm`?",
    "version": "did you mean `mag --version`?",
}
_FOR_KEYS = {
    **dict.fromkeys(("rm", "delete", "del", "revoke"), "remove"),
    **dict.fromkeys(("create", "new", "generate"), "add"),
    **dict.fromkeys(("ls", "show"), "list"),
}


class _UnparsedError(MagError):
    """The command line cannot be parsed."""

    exit_code = 2


def advice(word: str, commands: Collection[str]) -> str | None:
    """`None` if the word is like no command."""
    typed = word.lower()
    if typed in _ELSEWHERE:
        return _ELSEWHERE[typed]
    near = _nearest(typed, commands)
    return near and f"did you mean `mag {near}`?"


def _nearest(typed: str, commands: Collection[str]) -> str | None:
    near = (
        [command for command in commands if sorted(command) == sorted(typed)]  # as rnu is
        or difflib.get_close_matches(typed, commands, 1, _ALIKE)
        or [command for command in commands if len(typed) > 2 and command.startswith(typed)]
    )
    return near[0] if near else None


def refuse_mistakes(arguments: Sequence[str], commands: Mapping[str, object]) -> None:
    """Goes by the words before the first flag. A model wins over the command that it looks like."""
    match list(takewhile(lambda word: not word.startswith("-"), arguments)):
        case ["stop", model, *_]:  # Ollama's, which would do more here than was meant
            raise MagError(
                f"`mag stop` ends the whole server: `mag unload {model}` unloads a model"
            )
        case ["keys", word, *_] if word not in (own := getattr(commands["keys"], "commands", ())):
            near = _FOR_KEYS.get(word.lower()) or _nearest(word.lower(), own)
            fix = f"did you mean `mag keys {near}`?" if near else "`mag help keys` lists them"
            raise _UnparsedError(f"`mag keys` has no command {quoted(word)}: {fix}")
        case [word, *more] if word not in commands:
            meant = advice(word, commands)
            if (meant or more) and not _is_model(word):
                meant = meant or "`mag help` lists them"
                raise MagError(f"{word!r} is no command{' and no model' * (not more)}: {meant}")
            if more:
                raise MagError("the workbench starts with one model: `mag serve A B` takes several")


def _is_model(word: str) -> bool:
    from mag.library import matching  # slow to import

    if find_table(word, settings.load().models):
        return True
    return os.path.isfile(word) or matching.is_known(word)  # noqa: PTH113 (this never raises)
