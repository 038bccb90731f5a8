"""As test_any_file.py, for the other kinds of model and the files that go with a model."""

import shutil
from functools import cache, partial

import pytest
import torch
from hypothesis import given

from mag.engine import EngineOptions
from mag.engine.lifecycle.opening import open_model
from mag.engine.pooling.inputs import embedding_inputs, reranking_inputs
from mag.errors import MagError
from mag.kernels.ir.reference import ReferenceSession
from mag.library import LocalModel
from mag.models.vision import Size, find_encoder
from mag.models.vision.layers import Layers
from mag.settings.models import ModelTable
from tests.formats.test_fp8 import FORMS, twins
from tests.support import drafters, ollama, pooling, vision
from tests.support.adapters import as_gguf, tiny_adapter
from tests.support.damage import damaged, rewrite
from tests.support.models import edit_json, tiny_model
from tests.support.mutation import RANDOMS, seeded


def opened(path, draft="off", tables=()):
    model = open_model(LocalModel("m", path), EngineOptions("cpu", draft=str(draft)), tables)
    assert isinstance(model.sampling_defaults, dict) and model.tokenizer.vocab_size
    if draft == "off" and not model.pooling:
        assert ReferenceSession().forward(model.graph, [1, 2]).shape == (2, model.vocabulary)
    return model


# Each maker gives the files to damage, and a function that uses them.


def adapter(folder, format):
    base = tiny_model(folder, "llama", "hf")
    path = tiny_adapter(base, folder / "lora", alpha_pattern={"q_proj": 2}, use_rslora=True)
    path = path if format == "hf" else as_gguf(base, path, folder / "lora.gguf")
    return path, partial(opened, base, tables=[ModelTable("tuned", "m", path)])


def drafter(folder, name, format):
    target, path = getattr(drafters.PAIRS[name](folder), format)
    return path, partial(opened, target, "mtp" if path == target else path)


def encoder(folder, kind, format):
    if kind in ("embed", "rerank"):
        path = pooling.tiny_qwen3(folder, kind)
        path = path if format == "hf" else pooling.qwen3_gguf(path, folder / f"{path.name}.gguf")
    else:
        dense = [(32, "torch.nn.modules.activation.Tanh")] * (format == "hf")
        options = {"scores": kind != "bert", "dense": dense, "longest_input": 64}
        path = pooling.tiny_encoder(folder / "m", kind, **options)
        path = path if format == "hf" else pooling.encoder_gguf(path, folder / "m.gguf")

    def use():
        if (model := opened(path)).task == "embed":
            embedding_inputs(model, ["the cat é\0"])
        elif model.task == "rerank":
            reranking_inputs(model, "cat", ["the page"])

    return path, use


def seeing(folder, kind, format):
    path = vision.tiny_vision_model(folder, kind)[format == "gguf"]

    def use():
        model = opened(path)
        found = find_encoder(model.checkpoint, model.graph)
        assert found.layout(Size(24, 16)) and found.working_numbers(Size(24, 16)) > 0
        list((layers := Layers(found.tower, torch.device("cpu"))).load())
        list(found.encode(layers, found.resized(vision.picture((24, 16)))))

    return path if format == "hf" else path.with_name("mmproj-F32.gguf"), use


def ollamas(folder, family, early):
    file = ollama.convert(tiny_model(folder, family, "hf"), folder / "m.gguf", early=early)
    params = {"temperature": 0.5, "top_k": 5, "repeat_penalty": 1.1, "stop": ["a"]}
    path = ollama.keep(folder / "store", "m:latest", file, renderer="qwen3.5", params=params)
    return folder / "store", partial(opened, path)


def quantised(folder, form):
    path = twins(folder, form, "qwen35moe")[0]
    return path, partial(opened, path)


def sharded(folder, format):
    if format == "gguf":
        path = tiny_model(folder, shard_tensors=12)
        return folder, partial(opened, path)
    path = tiny_model(folder, "llama", "hf")
    shard = (path / "model.safetensors").rename(path / "model-00001-of-00001.safetensors")
    edit_json(path / "model.safetensors.index.json", weight_map={"model.norm.weight": shard.name})
    return path, partial(opened, path)


FORMATS = "hf", "gguf"
MAKERS = {
    adapter: [(format,) for format in FORMATS],
    drafter: [(name, format) for name in drafters.PAIRS for format in FORMATS],
    encoder: [(k, f) for k in ("bert", "xlm-roberta", "embed", "rerank") for f in FORMATS],
    seeing: [(kind, format) for kind in vision.KINDS for format in FORMATS],
    ollamas: [(family, early) for family in ollama.FAMILIES for early in (False, True)],
    quantised: [(form,) for form in FORMS],
    sharded: [(format,) for format in FORMATS],
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each file with a sound copy of it, and the function."""

    @cache
    def make(maker, arguments):
        place, use = maker(tmp_path_factory.mktemp("model"), *arguments)
        use()
        copies = tmp_path_factory.mktemp("sound")
        files = [path for path in sorted([place, *place.rglob("*")]) if path.is_file()]
        return [(p, shutil.copy(p, copies / f"{i}-{p.name}")) for i, p in enumerate(files)], use

    return make


@pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
@seeded(20)
@given(random=RANDOMS)
def test_a_damaged_file_is_used_or_refused_in_one_line(made, maker, random):
    files, use = made(maker, random.choice(MAKERS[maker]))
    weights = [1 if "token" in path.name else sound.stat().st_size ** 0.15 for path, sound in files]
    [(path, sound)] = random.choices(files, weights)
    rewrite(path, damaged(sound, random))
    try:
        use()
    except MagError as error:
        assert str(error).isprintable() and len(str(error)) < 1000
    finally:
        rewrite(path, sound.read_bytes())
