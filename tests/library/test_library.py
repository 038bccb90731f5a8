import json
import socket

import pytest
from huggingface_hub import constants

from mag import library
from mag.errors import MagError
from mag.formats import open_checkpoint
from tests.support.convert import write_gguf
from tests.support.models import CHATML, edit_json, tiny_model


def projector(path):
    return write_gguf(path, {"general.architecture": "clip"})


def test_safetensors_download_with_progress_and_then_need_no_network(tmp_path, hub, capfd):
    folder = tiny_model(tmp_path, format="hf")
    (folder / "pytorch_model.bin").write_bytes(b"not wanted")
    hub.publish("org/tiny", folder)
    reports = []
    model = library.resolve("org/tiny", progress=lambda *report: reports.append(report))
    assert model.id == "org/tiny" and open_checkpoint(model.path).tokenizer.chat_template == CHATML
    assert "pytorch_model.bin" not in hub.downloads
    assert reports[0][0] == 0 and reports == sorted(reports) and reports[-1][0] == reports[0][1]
    assert capfd.readouterr() == ("", "")
    hub.requests.clear()
    assert [library.resolve("org/tiny")] == [model] == library.installed()
    assert not hub.requests


def test_an_abandoned_download_is_not_installed_and_can_be_finished(tmp_path, hub):
    def give_up(done, total):
        if done > 0.6 * total:
            raise KeyboardInterrupt

    hub.publish("org/tiny", tiny_model(tmp_path, format="hf"))
    with pytest.raises(KeyboardInterrupt):
        library.resolve("org/tiny", progress=give_up)
    assert library.installed() == []
    with pytest.raises(MagError, match="has not been downloaded"):
        library.resolve("org/tiny", download=False)
    assert [library.resolve("org/tiny")] == library.installed()


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(tmp_path, hub):
    edit_json((folder := tiny_model(tmp_path, format="hf")) / "config.json", model_type="mpnet")
    hub.publish("org/mpnet", folder)
    with pytest.raises(MagError, match="org/mpnet has the architecture 'mpnet'"):
        library.resolve("org/mpnet")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("asked", "quant", "files"),
    [
        ("", "UD-Q4_K_XL", 1),
        (":q4_k_xl", "UD-Q4_K_XL", 1),
        (":Q6_K", "Q6_K", 1),
        (":Q8_0", "Q8_0", 3),
    ],
)
def test_one_quant_is_fetched_with_all_its_shards(hub, quants, asked, quant, files):
    model = library.resolve(f"org/m-GGUF{asked}")
    assert model.id == f"org/m-GGUF:{quant}" and open_checkpoint(model.path).quant == quant
    assert len(hub.downloads) == files
    assert [library.resolve(model.id, download=False)] == [model] == library.installed()


@pytest.mark.parametrize("quant", ["F16", "Q4_K_M"])
def test_a_projector_or_a_drafter_is_no_variant(quants, quant):
    with pytest.raises(MagError, match=f"no {quant}: it has UD-Q4_K_XL, Q6_K, Q8_0$"):
        library.resolve(f"org/m-GGUF:{quant}")


def test_bad_files_hide_no_other_model(quants):
    good, cut, split = (library.resolve(f"org/m-GGUF:{q}") for q in ("Q6_K", "Q4_K_XL", "Q8_0"))
    cut.path.unlink()
    cut.path.write_bytes(good.path.read_bytes()[:5000])
    next(split.path.parent.glob("*00002-of*")).unlink()
    projector(good.path.with_name("vision-F16.gguf"))
    assert library.installed() == [good]


def test_hub_refusals_are_explained(hub, quants, monkeypatch):
    hub.repositories["org/walled"], hub.forbidden = {}, {"org/walled"}
    with pytest.raises(MagError, match="refuses access to org/walled: check that your token"):
        library.resolve("org/walled")
    with pytest.raises(MagError, match="no repository org/absent"):
        library.resolve("org/absent")
    hub.gated.add("org/m-GGUF")
    with pytest.raises(MagError, match="is gated"):
        library.resolve("org/m-GGUF")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MagError, match=r"cannot download org/m-GGUF: .*offline"):
        library.resolve("org/m-GGUF")


def test_a_hub_that_cannot_be_reached_is_named_without_retries(hub, monkeypatch, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(MagError, match=r"org/m: the hub cannot be reached .*check the network"):
            library.resolve("org/m")
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize(
    "name",
    ["", "word", "models/absent.gguf", "/no/such", "../absent", "a\0b", "~no one/x", "x" * 999],
)
def test_a_name_that_cannot_be_a_repository_is_not_looked_up(hub, name):
    with pytest.raises(MagError, match="there is no model"):
        library.resolve(name)
    assert not hub.requests


def test_paths(tmp_path):
    folder = tiny_model(tmp_path, format="hf")
    assert library.resolve(str(folder)) == library.LocalModel("tiny-llama", folder)
    assert library.resolve(str(folder / "model.safetensors")).path == folder
    first = tiny_model(tmp_path / "files", shard_tensors=12)
    projector(first.with_name("another-f16.gguf"))
    assert library.resolve(str(first.parent)) == library.LocalModel("tiny-llama", first)
    tiny_model(first.parent, "qwen35")
    with pytest.raises(MagError, match=r"several models.*tiny-qwen35\.gguf"):
        library.resolve(str(first.parent))


def test_a_stale_index_gives_way_to_the_shards_that_a_repository_has(tmp_path, hub):
    hub.publish("org/tiny", tiny_model(tmp_path, format="hf"))
    files, stale = hub.repositories["org/tiny"], {"x": "model-00001-of-00009.safetensors"}
    files["model-00001-of-00001.safetensors"] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = json.dumps({"weight_map": stale}).encode()
    assert [library.resolve("org/tiny")] == library.installed()
