"""Whatever is typed into config.toml or as a model's name is read, or refused in one line."""

import contextlib

import pytest
from hypothesis import given

from mag import settings
from mag.errors import MagError
from mag.library.names import hub_name, is_link, parse
from tests.support.mutation import RANDOMS, mutate_text, seeded

CONFIG = """version = 1
device = "cpu"
memory = "8GiB"
idle = "15m"
history = 90
allowed_hosts = ["a", "b"]
[models.base]
model = "./a/m.gguf"
aliases = ["m-*"]
context = 4096
draft = "a/b"
temperature = 0.5
[models.tuned]
model = "base"
adapter = "~/lora"
pin = true
"""
VALUES = (
    *("0", "-1", "1.5", "nan", "inf", "1e308", "9" * 5000, "0x" + "f" * 5000, "true", "2026-01-01"),
    *('""', '"\\u0000"', '"\\n\\u001b"', '"²"', '"٣"', '"~nobody/x"', '"base"', '"tuned"'),
    *(f'"{"9" * 307}h"', f'"{"9" * 5000}G"', f'"{"a/" * 5000}"', f'"cuda:{"9" * 5000}"'),
    *("[]", "[[]]", "[1]", "{}", "{a = 1}", "[" * 600 + "]" * 600),
)
PIECES = (*"\"'[]{}=.#\\\n\r\0\x1b“é\ufeff", "\\n", '\n["\\n"]\n', "x" * 5000, *VALUES)
NAMES = (
    *("org/m-GGUF:Q4_K_M", "hf.co/org/m:latest", "https://huggingface.co/org/m/tree/main/Q8_0"),
    "https://huggingface.co/org/m/resolve/refs%2Fpr%2F1/a/m-Q8_0.gguf?download=true#top",
)


@contextlib.contextmanager
def refused_in_one_line():
    try:
        yield
    except MagError as error:
        assert str(error).isprintable() and len(str(error)) < 1000


@seeded(200)
@given(random=RANDOMS)
def test_a_changed_config_file(own_home, random):
    lines = CONFIG.splitlines()
    at = random.randrange(len(lines))
    key = random.choice([lines[at].partition(" ")[0], random.choice([*settings.SPECS])])
    lines[at] = f"{key} = {random.choice(VALUES)}"
    (path := settings.config_file()).parent.mkdir(exist_ok=True)
    path.write_bytes(
        random.choice(["\n".join(lines), mutate_text(CONFIG, random, PIECES)]).encode()
    )
    with refused_in_one_line():
        assert 0 <= settings.load().idle < float("inf")


@seeded(200)
@given(random=RANDOMS)
def test_a_changed_name_or_link(random):
    pieces = (*"/:[]@%?#\\. \n\0é\ud800\u2100", "..", "%2e%2e/", "%00", "%ff", "x" * 3000)
    name = mutate_text(random.choice(NAMES), random, pieces)
    with refused_in_one_line():
        hub_name(name)
        if is_link(name) and (found := parse(name)):
            assert ".." not in f"{found.repo}/{found.revision}/{found.path}".split("/")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("port = " + "[" * 600 + "]" * 600, "nested too deep"),
        ("port = " + "9" * 5000, "thousands of digits"),
        ("port = 0x" + "f" * 5000, "must be smaller"),
        ("version = 0x" + "f" * 5000, "has version"),
        ("allowed_hosts = [[]]", "a single value"),
        (f'idle = "{"9" * 307}h"', "must be seconds"),
        ('["\\n\\u001b"]', r"not under \[\\n\\x1b\]"),
    ],
    ids=range(7),
)
def test_what_python_cannot_hold_or_show_is_named(own_home, line, cause):
    (path := settings.config_file()).parent.mkdir()
    path.write_text(line)
    with pytest.raises(MagError, match=cause):
        settings.load()
