import json
import tomllib
from dataclasses import replace

import pytest
from ruamel.yaml import YAML

from mag.agents import AGENTS, Target, find
from mag.agents.connection import connect, disconnect
from mag.agents.formats import for_suffix
from mag.errors import MagError
from mag.system.folders import HAS_SYMLINKS
from tests.support.access import is_private

TARGET = Target("http://127.0.0.1:10100", 'org/model:"Q4" é', 32768)
JSON = """// größer
{
    "theme": "dark", // keep me
    /* and me, */ "env": { "A": "http://b//c" },
    "providers": {
        "other": {"models": [1, 2.5]} // keep me
    },
    'model': 'theirs',
}
"""
YAML_TEXT = """# größer
model: theirs   # keep me
base: &base {a: 1}
providers:
    other:
        list:
        - 'one'
        text: |
            keep me
        same: *base

    # keep me
modelRoles:
last: no
"""
TOML = """# größer
model = 'theirs'  # keep me

[model_providers.other] # keep me
name = "Other"

[projects."/a b"]
trust_level = "trusted"
"""
SAMPLES = {".json": JSON, ".yml": YAML_TEXT, ".yaml": YAML_TEXT, ".toml": TOML}
SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "unterminated": lambda text: text.rstrip().encode(),
}
every_agent = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)


def files_of(agent, save=str.encode):
    """Writes a user's files, and gives each with the entries that mag should put there."""
    found = {}
    for file in agent.files(TARGET):
        path = file.path(agent.folder())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(save(SAMPLES[path.suffix]))
        found[path] = file.entries
    return found


def data(path, encoding="utf-8-sig"):
    return for_suffix(path.suffix).data(path.read_text(encoding))


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@every_agent
@pytest.mark.parametrize("form", SAVED_AS)
def test_connect_keeps_the_users_text_and_disconnect_gives_back_every_byte(home, agent, form):
    files = files_of(agent, SAVED_AS[form])
    before, encoding = tree(home), "utf-16" if form == "utf-16" else "utf-8-sig"
    connect(agent, replace(TARGET, model="earlier", context=4096))
    connect(agent, TARGET)
    for path, entries in files.items():
        text = path.read_bytes().decode(encoding)
        assert text.count("keep me") == SAMPLES[path.suffix].count("keep me") and "größer" in text
        assert "earlier" not in text and path.read_bytes()[:3] == before[path][:3]
        assert form != "crlf" or "\n" not in text.replace("\r\n", "")
        for keys, value in entries.items():
            found = data(path, encoding)
            for key in keys:
                found = found[key]
            assert found == value or found["settings"] == value["settings"]  # Cline has a time
    assert any("32768" in path.read_text(encoding) for path in files)
    disconnect(agent)
    assert tree(home) == before


@every_agent
def test_new_files_are_valid_and_private_and_go_again(home, agent):
    connect(agent, TARGET)
    readers = {".json": json.loads, ".toml": tomllib.loads}
    paths = [path for path in home.rglob("*") if path.is_file()]
    for path in paths:
        assert readers.get(path.suffix, YAML(typ="safe").load)(path.read_text()) == data(path)
        assert is_private(path)
    assert len(disconnect(agent)) == len(paths) > 0
    assert tree(home) == {} and disconnect(agent) == []


@every_agent
@pytest.mark.parametrize("form", ["plain", "crlf"])
def test_changes_made_since_connecting_survive_a_disconnect(agent, form):
    files = files_of(agent, SAVED_AS[form])
    before = {path: data(path) for path in files}
    connect(agent, TARGET)
    for path in files:
        path.write_bytes(path.read_bytes().replace("größer".encode(), b"edited since"))
    disconnect(agent)
    for path in files:
        text = path.read_text()
        assert data(path) | {"version": 1} == before[path] | {"version": 1}
        assert "edited since" in text and "mag" not in text
        assert text.count("keep me") == SAMPLES[path.suffix].count("keep me")


def test_a_setting_that_the_user_has_changed_stays():
    agent = find("codex")
    [path] = files_of(agent)
    connect(agent, replace(TARGET, model="ours"))
    path.write_text(path.read_text().replace("ours", "newer"))
    disconnect(agent)
    assert data(path)["model"] == "newer" and "mag" not in data(path)["model_providers"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("pi", b'{\n"a": 1 "b": 2}', "line 2"),
        ("pi", b"[]", "table of settings"),
        ("pi", "{“a”: 1}".encode(), "line 1.*“"),
        ("pi", b'{"a": "\xe9"}', "UTF-8"),
        ("pi", "{}".encode("utf-16-le"), "UTF-16"),
        ("oh-my-pi", b"a: [1\nb: 2", "line 2"),
        ("oh-my-pi", b"a: &a {b: 1}\nmodelRoles: *a", "alias"),
        ("hermes", b"a: !!bool maybe", "not valid"),
        ("hermes", b'a: "\\UFFFFFFFF"', "not valid"),
        ("hermes", b"%YAML 1.3\n---\na: 1", "not valid"),
        ("codex", b"a = \n", "line 1"),
    ],
)
def test_a_file_that_cannot_be_edited_leaves_all_files_untouched(home, name, content, cause):
    agent = find(name)
    *_, last = files_of(agent)
    last.write_bytes(content)
    before = tree(home)
    with pytest.raises(MagError, match=f"{last.name}.*{cause}"):
        connect(agent, TARGET)
    assert tree(home) == before and disconnect(agent) == []


@pytest.mark.skipif(not HAS_SYMLINKS, reason="needs symbolic links")
def test_a_linked_jsonc_file_stays_a_link_and_a_key_makes_it_private(home):
    agent, real = find("opencode"), home / "dotfiles.jsonc"
    real.write_text("{}")
    real.chmod(0o644)
    agent.folder().mkdir(parents=True)
    (link := agent.folder() / "opencode.jsonc").symlink_to(real)
    [change] = connect(agent, replace(TARGET, api_key="secret"))
    assert link.is_symlink() and "secret" in real.read_text() and change.backup
    assert real.stat().st_mode & 0o777 == 0o600
    disconnect(agent)
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("{}", 0o644)


@pytest.mark.parametrize("change", [{"model": "{file:a}"}, {"api_key": "!ls"}, {"model": "a\nb"}])
def test_text_that_an_agent_would_expand_is_refused(change):
    with pytest.raises(MagError, match="do not take as text"):
        replace(TARGET, **change)
