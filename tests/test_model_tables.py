"""`[models.NAME]` in config.toml."""

import pytest

from mag import settings
from mag.settings import SettingError

pytestmark = pytest.mark.usefixtures("own_home")


def tables(text, **flags):
    settings.config_file().parent.mkdir(parents=True, exist_ok=True)
    settings.config_file().write_bytes(text if isinstance(text, bytes) else text.encode())
    return {table.name: table for table in settings.load(flags).models}


EXAMPLE = """
kv = "f16"
[models.coder]
model = "qwen3.6-35b-a3b"
aliases = ["gpt-5", "claude-*"]
context = 131072
top-p = 0.9
pin = true

[models.reviewer]
model = "qwen3.6-35b-a3b"
adapter = "~/adapters/review"
"""


@pytest.mark.parametrize("saved", [EXAMPLE, EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_an_adapter_shares_the_weights_of_the_table_with_its_model(saved):
    coder, reviewer = tables(saved).values()
    assert (coder.settings, coder.sampling) == ({"context": 131072}, {"top_p": 0.9})
    assert coder.aliases == ("gpt-5", "claude-*") and coder.pin and not reviewer.pin
    assert reviewer.leader == "coder" and reviewer.adapter.is_absolute()
    assert "~" not in str(reviewer.adapter)


def test_a_flag_or_a_variable_comes_before_a_table(monkeypatch):
    assert tables(EXAMPLE, context="512")["coder"].settings == {}
    monkeypatch.setenv("MAG_CONTEXT", "512")
    assert tables(EXAMPLE)["coder"].settings == {}


def test_tables_of_one_model_share_its_weights_unless_their_settings_differ():
    found = tables("""
        [models.tuned]
        model = "wide"
        adapter = "beside"
        [models.a]
        model = "m"
        kv = "k8v4"
        [models.hot]
        model = "m"
        temperature = 1.5
        [models.wide]
        model = "m"
        kv = "f16"
        [models."m.2"]
    """)
    leaders = {name: table.leader for name, table in found.items()}
    assert leaders == {"tuned": "wide", "a": "a", "hot": "a", "wide": "wide", "m.2": "m.2"}
    assert found["tuned"].adapter == settings.config_file().with_name("beside")
    assert [found[name].model for name in ("tuned", "m.2")] == ["m", "m.2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('models = ["a"]', "give each model a table"),
        ('[models]\ncoder = "a"', "give each model a table"),
        ('[[models.a]]\nmodel = "a"', "give each model a table"),
        ('[model.a]\nmodel = "a"', r"under \[models.NAME\]"),
        ("[models.qwen3.6]\npin = true", r'needs quotes, as \[models."qwen3.6"\]'),
        ('[models."a\\u001b"]', "cannot be a model's name"),
        ("[models.a]\ntemprature = 1", "did you mean temperature"),
        ("[models.a]\ntemperature = -1", "temperature must be a number from 0 to 100, not -1"),
        ("[models.a]\ntop_p = nan", "top_p must be a number"),
        ('[models.a]\nkv = "q4"', r"\[models.a\] kv must be"),
        ("[models.a]\nport = 1", "whole server's: move it above the first table"),
        ("[models.a]\naliases = [[]]", "must be a single value"),
        ('[models.a]\nmodel = ""', "must be a name or a path"),
        ('[models.a]\naliases = "B"\n[models.b]', "both answer to 'b'"),
        ('[models.a]\n[models.b]\nmodel = "a"\nadapter = "x"\nkv = "f16"', "set kv there"),
        ('[models.a]\nmodel = "b"\n[models.b]\nmodel = "a"', "cannot build on"),
        ("".join(f'[models.a{i}]\nmodel = "m"\nadapter = "x"\n' for i in range(17)), "at most 16"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(SettingError, match=cause):
        tables(text)
