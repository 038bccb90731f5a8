import pytest

from mag import library
from mag.cli import choice, downloads
from mag.engine import Engine, EngineOptions
from mag.library import catalog
from tests.support.drafters import PAIRS


def test_pulling_a_model_fetches_its_drafter_or_says_why_not(tmp_path, hub, capsys):
    entry, (target, drafter) = catalog.entries()["gemma-4-e2b"], PAIRS["assistant"](tmp_path).gguf
    files = hub.repositories[entry.repo] = {entry.file_names("UD-Q4_K_XL")[0]: target.read_bytes()}
    downloads.pull(model=entry.id)
    assert "can run without its drafter" in capsys.readouterr().err
    files[entry.drafter.file] = drafter.read_bytes()
    assert choice.add(Engine(), entry.id).drafter is None
    downloads.pull(model=entry.id)
    assert f"downloading {entry.drafter.file}" in capsys.readouterr().err
    assert choice.add(Engine(), entry.id).drafter.name == "assistant"


@pytest.mark.parametrize("format", ["gguf", "hf"])
def test_a_named_drafter_is_downloaded_once_and_is_no_model(tmp_path, hub, capsys, format):
    target, drafter = getattr(PAIRS["dflash"](tmp_path), format)
    if format == "hf":
        hub.publish("org/drafter", drafter)
    else:
        hub.repositories["org/drafter"] = {"m-DFlash-Q8_0.gguf": drafter.read_bytes()}
    options = EngineOptions(draft="org/drafter")
    assert choice.add_if_here(Engine(options), str(target)) is None
    assert choice.add(Engine(options), str(target)).drafter.name == "dflash"
    assert "downloading org/drafter" in capsys.readouterr().err
    asked = len(hub.requests)
    downloads.pull(model="org/drafter")
    assert choice.add_if_here(Engine(options), str(target)).drafter.name == "dflash"
    assert len(hub.requests) == asked and library.installed() == []
