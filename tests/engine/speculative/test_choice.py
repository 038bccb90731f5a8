"""What `--draft` means for a model."""

import shutil

import pytest
from huggingface_hub import constants

from mag import library, paths
from mag.cli import choice
from mag.engine import Engine, EngineOptions
from mag.errors import MagError
from mag.library import LocalModel, cache, catalog, download
from tests.support import drafters

LISTED = catalog.entries()["qwen3.6-35b-a3b"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "Repository", lambda *_, **__: pytest.fail("it downloads"))


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return drafters.mtp(tmp_path_factory.mktemp("mtp"), "qwen35")


@pytest.fixture(scope="module")
def dflash(tmp_path_factory):
    return drafters.PAIRS["dflash"](tmp_path_factory.mktemp("dflash"))


def chosen(path, draft="auto", id=f"{LISTED.repo}:UD-Q4_K_XL", **options):
    engine = Engine(EngineOptions(draft=str(draft), **options))
    return engine.add_model(LocalModel(id, path)).drafter


def place(repo, name):
    path = cache.folder_of(repo) / "snapshots" / "abc" / name
    path.parent.mkdir(parents=True)
    return path


def test_auto_takes_the_catalogs_drafter_if_it_is_here_and_else_the_head(with_head, dflash):
    target = with_head.gguf[0]
    assert chosen(dflash.gguf[0]) is None
    assert (chosen(target).name, chosen(target).optional) == ("mtp", True)
    shutil.copy(dflash.gguf[1], place(LISTED.drafter.repo, LISTED.drafter.file))
    assert (chosen(target).name, chosen(target).optional) == ("dflash", True)
    assert chosen(target, id="unlisted").name == "mtp"
    assert (chosen(target, "mtp").name, chosen(target, "mtp").optional) == ("mtp", False)
    assert chosen(target, "suffix") is chosen(target, "off") is None


def test_auto_leaves_out_what_it_cannot_read(with_head, tmp_path, caplog):
    place(LISTED.drafter.repo, LISTED.drafter.file).write_bytes(b"GGUF")
    assert chosen(with_head.gguf[0]).name == "mtp"
    assert "without the catalog's drafter" in caplog.text and LISTED.drafter.file in caplog.text
    broken = drafters.mtp(tmp_path, "qwen35", lambda _, tensors: tensors.pop("blk.2.attn_k.weight"))
    assert chosen(broken.gguf[0]) is None and "lacks tensor blk.2.attn_k" in caplog.text
    with pytest.raises(MagError, match=r"lacks tensor blk\.2\.attn_k"):
        chosen(broken.gguf[0], "mtp")


@pytest.mark.parametrize(("quantize", "layout"), [("none", "f32"), ("q4", "q4m")])
def test_drafters_are_quantised_as_their_model_is(with_head, dflash, quantize, layout):
    for draft in ("mtp", dflash.hf[1]):
        weights = chosen(with_head.hf[0], draft, quantize=quantize).graph.weights
        assert {w.layout.name for w in weights if "fc.weight" in w.name} == {layout}


def test_a_drafter_that_cannot_be_had_is_an_error_even_for_the_usual_model(
    dflash, tmp_path, monkeypatch
):
    monkeypatch.setattr(paths, "state_dir", lambda: tmp_path)  # no model has been served yet
    shutil.copy(dflash.gguf[0], place("org/m-GGUF", "m-Q8_0.gguf"))
    shutil.copy(dflash.gguf[1], place("org/m-DFlash-GGUF", "m-DFlash-Q8_0.gguf"))
    assert [model.id for model in library.installed()] == ["org/m-GGUF:Q8_0"]
    served = choice.add(Engine(EngineOptions(draft="org/m-DFlash-GGUF")), None)
    assert served.drafter.name == "dflash"
    with pytest.raises(MagError, match="org/m-GGUF:Q8_0 has no MTP head"):
        choice.add(Engine(EngineOptions(draft="mtp")), None)
