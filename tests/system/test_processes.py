"""Stopping a process, handing over to a program, and telling whose a connection is."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from mag.system import processes, signals, sockets
from mag.system.accounts import own_uid
from mag.system.peers import peer_uid

only_windows = pytest.mark.skipif(sys.platform != "win32", reason="about Windows' scripts")
WAITS = """
import time
from mag.system import signals
asked = []
signals.on_stop(lambda: asked.append(True))
print("ready", flush=True)
while not asked:
    time.sleep(0.01)
print("saved")
"""
BECOMES = (
    "import os, sys; from mag.system.processes import become; become(sys.argv[1:], os.environ)"
)
ECHOES = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, encoding="utf-8", **pipes, **options)


def test_a_detached_process_that_is_asked_to_stop_ends_in_its_own_way():
    with python(WAITS, **processes.DETACHED) as process:
        assert process.stdout.readline() == "ready\n"
        signals.ask_to_stop(process)
        assert (process.stdout.read(), process.wait()) == ("saved\n", 0)


def test_one_that_does_not_listen_yet_is_ended():
    with python("input()") as process:
        signals.ask_to_stop(process)
        assert process.wait() == signals.TERMINATED


def test_a_program_gets_its_arguments_and_gives_its_status():
    arguments = ['model="a b"', "x & y", "größe\\", "", "50%"]
    with python(BECOMES, sys.executable, "-c", ECHOES, *arguments) as process:
        assert (json.loads(process.stdout.read()), process.wait()) == (arguments, 7)


@only_windows
def test_arguments_pass_through_a_script_of_npms_as_text(tmp_path):
    (tmp_path / "echo.py").write_text(ECHOES)
    script = tmp_path / "my agent.cmd"
    script.write_text(f'@"{sys.executable}" "%~dp0echo.py" %*\n')
    arguments = ['model="a b"', "x & y | z > w", 'say "a&b"', "folder\\", "!PATH!"]
    with python(BECOMES, script, *arguments) as process:
        assert (json.loads(process.stdout.read()), process.wait()) == (arguments, 7)
    with python(BECOMES, script, "%PATH%") as process:
        assert "would not pass on the '%'" in process.stderr.read()


@only_windows
def test_a_program_is_not_taken_from_the_working_directory(tmp_path, monkeypatch):
    (installed := tmp_path / "npm").mkdir()
    for path in (tmp_path / "claude.cmd", installed / "claude", installed / "claude.cmd"):
        path.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f".{os.pathsep}{installed}")
    assert processes.find_program("claude") == str(installed / "claude.cmd")


def test_a_connection_is_its_makers_and_one_that_is_gone_is_nobodys():
    with sockets.listen(("127.0.0.1", 0), socket.AF_INET, 60) as listener:
        server = listener.getsockname()
        code = f"import socket; (link := socket.create_connection({server})).send(b'?'); input()"
        with python(code) as process:
            link, client = listener.accept()
            with link:
                link.recv(1)
                assert peer_uid(client, server) == own_uid()
                process.communicate("\n")
        assert peer_uid(client, server) is None


def test_the_monotonic_clock_tells_steps_apart():
    """One that ticks every 16 ms gives some readings in a row twice, whatever the load."""
    readings = [(time.monotonic(), sum(range(2000)))[0] for _ in range(100)]
    assert readings == sorted(set(readings))
