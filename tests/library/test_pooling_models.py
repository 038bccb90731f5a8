"""Fetching and listing embedding models."""

import pytest

from mag import MagError, library
from mag.formats import open_checkpoint
from mag.library.device import find_device
from mag.library.survey import Plan, survey
from mag.models import trace
from tests.support.models import edit_json, tiny_model
from tests.support.pooling import tiny_encoder, tiny_qwen3


def test_a_download_has_the_modules_and_one_that_lacks_them_is_completed(hub, tmp_path):
    source = tiny_encoder(tmp_path / "m", dense=[(32, "torch.nn.Tanh")], longest_input=40)
    hub.publish("org/embedder", source)
    path = library.resolve("org/embedder").path
    model = trace(open_checkpoint(path))
    assert (model.context, model.graph.logits.width) == (40, 32)
    for name in ("modules.json", "2_Dense/model.safetensors"):
        (path / name).unlink()
        assert library.installed() == []
        assert (library.resolve("org/embedder").path / name).exists()


def test_an_encoder_that_does_not_pool_is_refused_before_its_weights(hub, tmp_path):
    (tiny_encoder(tmp_path / "m") / "modules.json").unlink()
    hub.publish("org/masked", tmp_path / "m")
    with pytest.raises(MagError, match=r"no modules\.json"):
        library.resolve("org/masked")
    assert hub.downloads == ["config.json"]


def test_a_download_has_the_settings_for_images(hub, tmp_path):
    source, names = tiny_model(tmp_path, format="hf"), ("preprocessor", "processor")
    for name in names:
        edit_json(source / f"{name}_config.json", own=name)
    hub.publish("org/m", source)
    assert all((library.resolve("org/m").path / f"{n}_config.json").exists() for n in names)


def test_they_are_listed_with_their_task_and_no_speed_of_decoding(hub, tmp_path):
    sources = {
        "org/embedder": tiny_encoder(tmp_path / "embedder"),
        "org/Qwen3-Reranker-1B": tiny_qwen3(tmp_path, "rerank"),
    }
    for name, source in sources.items():
        hub.publish(name, source)
        library.resolve(name)
    found = survey(find_device("cpu", 4 << 30), Plan(4096), {})
    own = {one.model: (one.task, one.fits, one.decode_tok_s) for one in found.listings if one.path}
    assert found.problems == [] and own == {
        "org/embedder": ("embed", True, None),
        "org/Qwen3-Reranker-1B": ("rerank", True, None),
    }
