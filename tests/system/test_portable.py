"""What keeps mag running on Windows, checked on any system. mypy checks the rest, for win32."""

import ast
import re
from pathlib import Path

import pytest

import mag

PACKAGE = Path(mag.__file__).parent
PLATFORM = re.compile(
    r"(?:sys\.platform|os\.name|ctypes\.CDLL\(None|mmap\.(?:MAP|MADV|PROT)_|signal\.SIG(?!INT|_DFL))"
    r"|os\.(?:pread|pwrite|exec[lv]|fork|posix_|sched_|get\w*[ug]id|kill|setsid|l?chown|O_DIRECT)"
    r"|(?:start_new_session|preexec_fn|pass_fds)=|\.st_ctime"
    r"|^ *(?:import|from) (?:fcntl|grp|msvcrt|pwd|readline|resource|select|termios|winreg)\b",
    re.MULTILINE,
)
TEXT_CALLS = {"read_text": 0, "write_text": 1}  # and the place of the encoding
ONLY_ON_MACOS = {("hardware/gauge.py", "ctypes.CDLL(None")}


@pytest.fixture(scope="module")
def sources():
    return {p.relative_to(PACKAGE).as_posix(): p.read_text("utf-8") for p in PACKAGE.rglob("*.py")}


def test_only_the_system_package_depends_on_the_platform(sources):
    found = {
        (name, match)
        for name, text in sources.items()
        if not name.startswith("system/")
        for match in PLATFORM.findall(text)
    }
    assert found == ONLY_ON_MACOS


def lacks_encoding(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    keywords = {keyword.arg for keyword in call.keywords}
    if "encoding" in keywords:
        return False
    if name in TEXT_CALLS:
        return len(call.args) <= TEXT_CALLS[name]
    modes = [a.value for a in call.args if isinstance(a, ast.Constant) and isinstance(a.value, str)]
    in_text_mode = name in ("open", "fdopen") and any(
        re.fullmatch("[rwax]t?[+]?", m) for m in modes
    )
    return in_text_mode or (name in ("run", "Popen", "check_output") and "text" in keywords)


def test_text_is_read_and_written_in_a_named_encoding(sources):
    """Windows would take a legacy code page."""
    found = [
        f"{name}:{node.lineno}"
        for name, text in sources.items()
        if re.search(r"_text\(|open\(|text=", text)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and lacks_encoding(node)
    ]
    assert found == []
