"""What a first word that is no command was meant to be."""

import difflib
import os
from collections.abc import Collection

from mag.errors import MagError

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


def advice(word: str, commands: Collection[str]) -> str | None:
    """`None` if the word is like no command."""
    typed = word.lower()
    if typed in _ELSEWHERE:
        return _ELSEWHERE[typed]
    near = (
        [command for command in commands if sorted(command) == sorted(typed)]  # as rnu is
        or difflib.get_close_matches(typed, commands, 1, _ALIKE)
        or [command for command in commands if len(typed) > 2 and command.startswith(typed)]
    )
    return f"did you mean `mag {near[0]}`?" if near else None


def refuse_misspelt_command(word: str, commands: Collection[str]) -> None:
    """A model of that name wins over the command that it looks like."""
    if (meant := advice(word, commands)) and not _is_model(word):
        raise MagError(f"{word!r} is no command and no model: {meant}")


def _is_model(word: str) -> bool:
    from mag.library import matching  # slow to import

    return os.path.isfile(word) or matching.is_known(word)  # noqa: PTH113 (this never raises)
