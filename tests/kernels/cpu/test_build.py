"""Finding a compiler, and the cache of what it made."""

import ctypes
import shlex
import subprocess
import sys

import pytest

from mag.errors import MagError
from mag.kernels.backends.cpu import build
from mag.kernels.backends.cpu.backend import CpuBackend

PLAIN = build.INSTRUCTION_SETS["plain"]


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """An empty cache, and a CC that copies a real library. Gives a count of its runs."""
    real, script, runs = build.build(PLAIN), tmp_path / "my cc", tmp_path / "runs"
    script.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\n'
        f"echo >> {shlex.quote(str(runs))}\n"
        'while [ "$1" != -o ]; do shift; done\n'
        f'echo half > "$2"; sleep 0.3; cp {shlex.quote(str(real))} "$2"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CC", shlex.quote(str(script)))
    return lambda: len(runs.read_text())


def test_two_processes_compile_once(compiler):
    code = (
        "import ctypes; from mag.kernels.backends.cpu.build import *;"
        "ctypes.CDLL(build(INSTRUCTION_SETS['plain'])).mag_run"
    )
    root = build.SOURCES.parents[4]
    processes = [subprocess.Popen([sys.executable, "-c", code], cwd=root) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    build.build(PLAIN)
    assert compiler() == 1


@pytest.mark.parametrize("kept", [0, 10_000])  # the second has a header, and `dlopen` dies of it
def test_a_damaged_library_is_built_again(compiler, kept):
    library = build.build(PLAIN)
    library.write_bytes(library.read_bytes()[:kept] + b"not a library")
    CpuBackend(instruction_set="plain")
    assert compiler() == 2


def test_sources_in_a_subfolder_are_built_and_name_the_library(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(build, "SOURCES", sources := tmp_path / "c")
    (sources / "ssm").mkdir(parents=True)
    (sources / "library.c").write_text("typedef int Pool, Deep;")
    (sources / "entry.c").write_text(
        "#define X(name) run_##name(0, 0);\nint answer(void) { KERNELS return result; }"
    )
    (sources / "ssm" / "deep.c").write_text(
        '#include "deep.h"\nstatic int result;\n'
        "static void run_Deep(Pool *pool, const Deep *op) { result = ANSWER; }"
    )
    for answer in (1, 2):
        (sources / "ssm" / "deep.h").write_text(f"#define ANSWER {answer}")
        assert ctypes.CDLL(build.build(PLAIN)).answer() == answer


def test_changed_source_is_not_served_from_the_cache(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "library.c").touch()
    (tmp_path / "vector.h").write_text("one")
    first = build.build(PLAIN)
    (tmp_path / "vector.h").write_text("two")
    assert build.build(PLAIN) != first and compiler() == 2


def test_no_compiler_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(MagError, match=r"need a C compiler.*ziglang"):
        CpuBackend()


@pytest.mark.parametrize(
    ("command", "message"),
    [("no-such-cc", "CC is 'no-such-cc'"), ("{cc} --no-such-option", "could not compile.*error")],
)
def test_a_bad_compiler_is_a_one_line_error(tmp_path, monkeypatch, command, message):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    monkeypatch.setenv("CC", command.format(cc=shlex.join(build.find_compiler()[0])))
    with pytest.raises(MagError, match=message) as raised:
        CpuBackend()
    assert "\n" not in str(raised.value) and not list(tmp_path.rglob("*.so"))


def test_a_cache_that_cannot_be_written_is_a_clear_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "file"))
    with pytest.raises(MagError, match="cannot write compiled kernels"):
        CpuBackend()


def test_a_full_disk_is_not_blamed_on_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "sh -c 'echo ld: error: No space left on device; exit 1'")
    with pytest.raises(MagError, match=r"no room.*TMPDIR"):
        CpuBackend()


def test_an_instruction_set_that_this_cpu_lacks_is_refused():
    lacking = next(name for name in build.INSTRUCTION_SETS if name not in build.runnable())
    with pytest.raises(MagError, match=f"but not '{lacking}'"):
        CpuBackend(instruction_set=lacking)
