"""However an agent's file is written, mag changes only its own entries, or refuses in one line."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given

from mag.agents import AGENTS
from mag.agents.editing import _MISSING, _Document, with_changes, with_entries, without_entries
from mag.errors import MagError
from tests.agents.test_connection import SAMPLES, TARGET
from tests.support.mutation import RANDOMS, mutate_text, seeded

FILES = [file for agent in AGENTS for file in agent.files(TARGET)]
PIECES = (
    *"{}[]:,\"'#=.\\\n\r\t -?|>&*!%@`\ufeff\x85\u2028\x1bé",
    *("\r\n", "/*", "*/", "//", "{}", "[]", "null", "nan", ".nan", "NaN", "1e999", "9" * 5000),
    *("\n---\n", "\n...\n", "<<: *base\n", "&a ", "*base", "!!set ", "!!binary ", "!!int ", "? "),
    *(
        "!!bool ",
        "!!float ",
        "!!omap ",
        "!!timestamp ",
        "2026-13-45",
        "2026-01-01",
        "0x",
        "\\ud800",
    ),
    *('"""', "[" * 600, "\n[[model_providers]]\n", "\n[model_providers]\n", "%YAML 1.1\n---\n"),
)
VALUES = ("1", '"a"', "[]", "{}", "[{}]", "null", "", '{"a": 1}', "{a = 1}", "&a {b: *a}")


def users_text(file, random):
    """A sample with faults of typing, or with odd values where mag's entries go."""
    suffix = Path(file.names[-1]).suffix
    if random.random() < 0.6:
        return mutate_text(SAMPLES[suffix], random, PIECES, most=2)
    keys, text = random.choice([*file.entries]), random.choice(VALUES)
    for depth, key in reversed([*enumerate(keys[: random.randint(1, len(keys))])]):
        block = f"\n{'  ' * depth}{key}: {text}"
        table = f"{{{key} = {text}}}" if depth else f"{key} = {text}\n"
        text = {".json": f'{{"{key}": {text}}}', ".toml": table}.get(suffix, block)
    return mutate_text(text, random, PIECES, most=1) if random.random() < 0.5 else text


def others(path, content, file):
    """The settings that are not on the way to any of mag's."""
    mags = {keys[0] for keys in (*file.entries, *file.defaults)}
    return repr({k: v for k, v in _Document(path, content).get(()).items() if k not in mags})


@pytest.mark.parametrize("suffix", [".json", ".toml", ".yml"])
@seeded(30)
@given(random=RANDOMS)
def test_entries_go_in_and_out_and_the_rest_stays(suffix, random):
    file = random.choice([f for f in FILES if f.names[-1].replace("yaml", "yml").endswith(suffix)])
    path, before = Path(file.names[-1]), users_text(file, random).encode()
    try:
        connected = with_entries(path, before, file)
        document = _Document(path, connected)
        assert {keys: document.get(keys) for keys in file.entries} == file.entries
        assert others(path, connected, file) == others(path, before, file)
        for read in (json.loads, tomllib.loads):  # what a strict reader took, it still takes
            assert parses(read, connected) or not parses(read, before) or not before.strip()
        edited = mutate_text(connected.decode(), random, PIECES, most=1).encode()
        undone = without_entries(path, connected, before, file.entries)
        assert others(path, undone, file) == others(path, before, file)
        for keys in file.entries:
            old, now = (_Document(path, content).get(keys) for content in (before, undone))
            assert repr(now) == repr(old) and (now is _MISSING) == (old is _MISSING)
        merged, _ = with_changes(path, before, file, (connected, edited), [TARGET.url])
        assert TARGET.v1.encode() + b'"' not in merged
        undone = without_entries(path, edited, before, file.entries)
        assert others(path, undone, file) == others(path, edited, file)
    except MagError as error:
        assert str(error).isprintable() and len(str(error)) < 1000


def parses(read, content):
    try:
        return read(content.decode()) not in ({}, None)
    except (ValueError, RecursionError):
        return False
