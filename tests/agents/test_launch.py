"""Whatever a launched agent saves reaches its real folder, and mag's own entries never do."""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from mag import paths
from mag.agents import AGENTS, Target, find, launching
from mag.agents.description import File
from mag.agents.editing import with_entries
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Served

PI, TARGET = find("pi"), Target("http://127.0.0.1:10100", "mag-model", 32768, "secret")
MINE = {"auth.json": "old login", "settings.json": '{"theme": "dark"}', "sessions/1": "first"}


def put(folder, files):
    """Saves by rename, as agents do."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := (folder / name).with_name("draft")).write_text(text)
        draft.replace(folder / name)


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def kept():
    return sorted(texts(paths.state_dir() / "launch/kept").values())


def start(agent=PI, target=TARGET):
    return launching.prepare(agent, target).view


@pytest.fixture
def real():
    put(PI.folder(), MINE)
    return PI.folder()


@pytest.fixture(params=["one disk", "two disks"])
def disks(request, monkeypatch, home):
    rename = os.rename

    def across(old, new):
        if (home in Path(old).parents) != (home in Path(new).parents):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(old, new)

    if request.param == "two disks":
        monkeypatch.setattr(os, "rename", across)


def test_saves_by_rename_and_new_files_and_folders_reach_the_real_folder(real, disks):
    (real / "auth.json").chmod(0o600)
    saved = {"auth.json": "new login", "history": "h", "sessions/2": "s", "skills/a/b": "new"}
    put((view := start()).folder, saved)
    view.close()
    assert texts(real) == MINE | saved and not kept()
    assert (real / "auth.json").stat().st_mode & 0o777 == 0o600
    assert (view.folder / "skills/a/b").read_text() == "new"  # a path that the agent has stored


def test_a_first_launch_makes_the_real_folder():
    put((view := start()).folder, {"auth.json": "login"})
    view.close()
    assert texts(PI.folder()) == {"auth.json": "login"}


def test_a_save_goes_through_the_users_own_link(real, home):
    (real / "auth.json").rename(home / "dotfile")
    (real / "auth.json").symlink_to(home / "dotfile")
    put((view := start()).folder, {"auth.json": "new login"})
    view.close()
    assert (real / "auth.json").is_symlink() and (home / "dotfile").read_text() == "new login"


@pytest.mark.parametrize("moved", ["auth.1", "sessions/auth.1", "archive/auth.1"])
def test_a_file_that_is_moved_away_and_made_anew_is_there_twice(real, disks, moved):
    view = start()
    (view.folder / moved).parent.mkdir(exist_ok=True)
    (view.folder / "auth.json").rename(view.folder / moved)
    put(view.folder, {"auth.json": "new login"})
    view.close()
    assert texts(real) == MINE | {"auth.json": "new login", moved: "old login"}


def test_a_logout_holds(real):
    ((view := start()).folder / "auth.json").unlink()
    view.close()
    assert "auth.json" not in texts(real) and kept() == ["old login"]


@pytest.mark.parametrize("running", [False, True])
def test_emptying_a_view_deletes_nothing(real, running):
    view = start()
    if not running:
        view.close()
    for entry in view.folder.iterdir():
        entry.unlink()
    (view if running else start()).close()
    assert texts(real) == MINE


@pytest.mark.parametrize("agent", [a for a in AGENTS if not a.launch], ids=lambda a: a.name)
def test_settings_that_the_agent_changes_are_saved_without_mags_entries(agent):
    view, files = start(agent), agent.files(TARGET)
    for file in files:
        copy = file.path(view.folder)
        copy.with_name(f"{copy.name}.bak").write_bytes(copy.read_bytes())
        changes = {("providers", "cloud"): {"token": "login"}, ("last",): {"key": "secret"}}
        copy.write_bytes(with_entries(copy, copy.read_bytes(), File((), changes)))
    view.close()
    saved = texts(agent.folder()).values()
    assert len(saved) == len(files) and all("login" in text for text in saved)
    assert not any("mag" in text or "secret" in text for text in saved)


def test_a_settings_file_keeps_its_comments_and_what_changed_outside(real):
    view = start()
    put(real, {"settings.json": '{"theme": "dark", /* mine */ "font": 9}'})
    data = json.loads((view.folder / "settings.json").read_text())
    put(view.folder, {"settings.json": json.dumps(data | {"theme": "light", "defaultModel": "x"})})
    view.close()
    assert texts(real)["settings.json"] == '{"theme": "light", /* mine */ "font": 9}'


@pytest.mark.parametrize("torn", ["", '{"theme": "li'])
def test_a_torn_copy_does_not_reach_the_real_file(real, torn):
    put((view := start()).folder, {"settings.json": torn})
    view.close()
    assert texts(real) == MINE and kept() == [torn]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_launches_keep_their_own_models_and_lose_nothing(real, order):
    views = [start(target=replace(TARGET, model=name)) for name in ("first", "second")]
    for number, (view, name) in enumerate(zip(views, ("first", "second"), strict=True)):
        assert json.loads((view.folder / "settings.json").read_text())["defaultModel"] == name
        put(view.folder, {"auth.json": name, f"logs/{name}": name})
        os.utime(view.folder / "auth.json", (number, number))
    for index in order:
        views[index].close()
    assert texts(real) == MINE | {"auth.json": "second"} | {
        f"logs/{name}": name for name in ("first", "second")
    }
    assert kept() == ["first"]


def test_two_launches_of_claude_code_keep_their_own_models_and_stay_off_the_cloud():
    plans = [launching.prepare(find("claude"), replace(TARGET, model=name)) for name in "ab"]
    settings = [json.loads(Path(plan.arguments[1]).read_text())["env"] for plan in plans]
    assert [each["ANTHROPIC_MODEL"] for each in settings] == ["a", "b"]
    assert settings[0]["CLAUDE_CODE_USE_BEDROCK"] == "0"


def test_what_cannot_be_saved_now_is_saved_later(real, caplog, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    put((view := start()).folder, {"history": "h"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", refuse)
        view.close()
    assert "not saved" in caplog.text and texts(real) == MINE
    start().close()
    assert texts(real) == MINE | {"history": "h"}


def test_what_the_first_release_left_in_a_view_is_taken_home(real):
    old = paths.state_dir() / "launch" / f"pi-{hashlib.sha256(TARGET.url.encode()).hexdigest()[:8]}"
    saved = {"auth.json": "new login", "skills/a": "new"}
    put(old, saved | {"settings.json": '{"defaultProvider": "mag"}'})
    (old / "sessions").symlink_to(real / "sessions")
    os.utime(real / "auth.json", (0, 0))
    assert (start().folder / "auth.json").read_text() == "new login"
    assert texts(real) == MINE | saved and kept() == ["old login"]
    assert (old / "skills/a").read_text() == "new" and (old / "settings.json").exists()


@pytest.fixture
def launched(real, tmp_path, monkeypatch):
    """`mag launch` of an agent that has saved a login by rename, and ends with its input."""
    (program := tmp_path / "pi").write_text(
        '#!/bin/sh\ncd "$PI_CODING_AGENT_DIR"\nprintf "new login" > draft\nmv draft auth.json\n'
        "echo saved\nread line\nexit 7\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with ExitStack() as stack:
        url = Served.start(ScriptedEngine(), stack).url
        command = [sys.executable, "-m", "mag", "launch", "pi", "--url", url, "--api-key", "secret"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        assert process.stdout.readline() == b"saved\n"
        yield process


@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGHUP])
def test_mag_launch_saves_however_the_agent_ends(real, launched, number):
    launched.send_signal(number) if number else launched.stdin.close()
    assert launched.wait(60) == (128 + number if number else 7)
    assert texts(real) == MINE | {"auth.json": "new login"}


def test_the_key_does_not_stay_on_a_command_line_while_the_agent_runs(launched):
    process = psutil.Process(launched.pid)
    assert not any("secret" in each.cmdline() for each in (process, *process.children()))


def test_a_killed_launch_is_written_back_once_its_agent_has_gone_too(real, launched):
    launched.kill()
    launched.wait()
    launching.prepare(PI, TARGET)
    assert texts(real) == MINE
    launched.stdin.close()
    launched.stdout.read()
    subprocess.run([sys.executable, "-m", "mag", "disconnect", "pi"], check=True)
    assert texts(real) == MINE | {"auth.json": "new login"}
