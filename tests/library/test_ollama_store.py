"""Ollama's folder: each manifest is a model, under its own name."""

import pytest

from mag import library
from mag.engine.lifecycle.opening import open_model
from mag.engine.options import EngineOptions
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.library.elsewhere import find_elsewhere, found_elsewhere
from mag.library.local import files_of
from mag.library.survey import on_disk
from tests.support import ollama
from tests.support.logits import reference_logits
from tests.support.models import tiny_model


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def weights(tmp_path, family="qwen35", **options):
    folder = tiny_model(tmp_path, family, "hf")
    return ollama.convert(folder, tmp_path / f"{family}.gguf", early=True, **options)


def opened(name):
    return open_model(library.resolve(name, download=False), EngineOptions())


def test_tags_over_one_blob_are_models_with_their_own_parameters(tmp_path, store):
    file = weights(tmp_path)
    stated = {"temperature": 0.6, "repeat_penalty": 1.1, "top_k": -4, "stop": ["x"]}
    ollama.keep(store, "base:1b", file)
    ollama.keep(store, "mine:latest", file, params=stated)
    ollama.keep(store, "remote:cloud")
    kept = [model for model in on_disk() if model.found_in == "Ollama"]
    assert [(m.name, m.file_bytes) for m in kept] == [
        (name, file.stat().st_size) for name in ("base:1b", "mine:latest")
    ]
    assert opened("base:1b").sampling_defaults == {}
    assert opened("mine:latest").sampling_defaults == {
        "temperature": 0.6,
        "repetition_penalty": 1.1,
    }


def test_a_model_goes_by_the_names_that_ollama_takes(tmp_path, store):
    plain = ollama.keep(store, "tiny:latest", weights(tmp_path))
    (pulled := store / "manifests/hf.co/org/Tiny-GGUF/Q4_K_M").parent.mkdir(parents=True)
    pulled.write_bytes(plain.read_bytes())
    names = "tiny", "tiny:latest", "Tiny-GGUF:Q4_K_M", "hf.co/org/tiny-gguf:q4_k_m"
    assert [find_elsewhere(name).path for name in names] == [plain, plain, pulled, pulled]
    assert find_elsewhere("tiny:1b") is find_elsewhere("hf.co/other/Tiny-GGUF:Q4_K_M") is None


def test_a_blob_or_a_manifest_is_served_under_the_models_name(tmp_path, store):
    manifest = ollama.keep(store, "tiny:1b-q8_0", weights(tmp_path))
    for path in (manifest, *files_of(manifest)):
        model = opened(str(path))
        assert (model.id, model.path, model.quant) == ("tiny:1b-q8_0", manifest, "Q8_0")


def test_a_model_has_changed_once_ollama_has_pulled_it_again(tmp_path, store):
    ollama.keep(store, "tiny:1b", weights(tmp_path))
    model = opened("tiny:1b")
    assert not model.changed()
    manifest = ollama.keep(store, "tiny:1b", weights(tmp_path, "lfm2"))
    assert model.changed() and open_checkpoint(model.path).architecture == "lfm2"
    manifest.unlink()
    with pytest.raises(MagError, match=r"^tiny:1b is no longer in Ollama's folder"):
        open_checkpoint(model.path)


def test_the_shards_of_a_split_model_are_its_layers(tmp_path, store):
    first = tiny_model(tmp_path, shard_tensors=8)
    manifest = ollama.keep(store, "tiny:1b", *files_of(first))
    assert reference_logits(manifest, [1, 2, 3]).equal(reference_logits(first, [1, 2, 3]))


def without(name):
    return lambda metadata, tensors: metadata.pop(name, None) or tensors.pop(name)


def test_every_refusal_names_the_model_and_no_blob(tmp_path, store):
    good = weights(tmp_path).read_bytes()
    cases = {
        "is damaged: it is cut short": ([good[:-99]], {}),
        "is not a GGUF file": ([b"text"], {}),
        "has the architecture 'qwen99'": ([good.replace(b"qwen35", b"qwen99")], {}),
        "lacks tensor blk.0.ssm_a": (
            [weights(tmp_path, edit=without("blk.0.ssm_a")).read_bytes()],
            {},
        ),
        "lacks the setting block_count": (
            [weights(tmp_path, edit=without("qwen35.block_count")).read_bytes()],
            {},
        ),
        "needs the pre-tokenizer 'qwen99'": (
            [
                good.replace(
                    b"pre\x08\0\0\0\x06\0\0\0\0\0\0\0qwen35",
                    b"pre\x08\0\0\0\x06\0\0\0\0\0\0\0qwen99",
                )
            ],
            {},
        ),
        "is damaged: its JSON does not parse": ([good], {"params": "{"}),
        "has an ADAPTER": ([good], {"adapter": b"GGUF"}),
    }
    for cause, (files, layers) in cases.items():
        ollama.keep(store, "tiny:1b", *files, **layers)
        with pytest.raises(MagError) as refusal:
            opened("tiny:1b").tokenizer.decode([])
        assert str(refusal.value).startswith(f"tiny:1b {cause}")
        assert "sha256" not in str(refusal.value)
    files_of(ollama.keep(store, "tiny:1b", good))[0].unlink()
    with pytest.raises(MagError, match=r"^tiny:1b lacks its weights .* `ollama pull tiny:1b`"):
        opened("tiny:1b")


@pytest.mark.parametrize(
    "content", ["", "[]", '{"layers": [1]}', '{"layers": [{"digest": "../x"}]}']
)
def test_a_damaged_manifest_hides_no_other_model(tmp_path, store, content):
    ollama.keep(store, "good:1b", weights(tmp_path)).with_name("bad").write_text(content)
    assert [model.id for keeper, model in found_elsewhere() if keeper == "Ollama"] == ["good:1b"]
