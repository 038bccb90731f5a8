"""Which mmproj file belongs to a model, and what mag makes of a faulty one."""

import shutil

import gguf
import pytest

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.mmproj import find_mmproj
from mag.models import trace
from mag.models.vision import NoVisionError, find_encoder
from tests.support.convert import write_gguf
from tests.support.models import tiny_model
from tests.support.vision import tiny_vision_model


def mmproj(path, width=64, kind="qwen3vl_merger", **more):
    metadata = {"general.architecture": "clip", "clip.projector_type": kind}
    write_gguf(path, metadata | {"clip.vision.projection_dim": width} | more)


def found(model):
    checkpoint = find_mmproj(open_checkpoint(model), ["qwen3vl_merger"])
    return checkpoint and checkpoint.path.name


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path, "qwen35").rename(tmp_path / "Coder-9B-Q8_0.gguf")


def test_the_one_beside_a_model_is_taken_in_16_bits_if_it_fits(model, tmp_path):
    mmproj(tmp_path / "mmproj-wide-F16.gguf", width=128)
    mmproj(tmp_path / "mmproj-gemma-F16.gguf", kind="gemma4v")
    assert found(model) is None
    for quant in ("Q8_0", "F32", "F16"):
        mmproj(tmp_path / f"mmproj-{quant}.gguf")
    shutil.copy(model, tmp_path / "Coder-9B-Q4_K_M.gguf")
    assert found(model) == "mmproj-F16.gguf"
    (tmp_path / "Q8_0").mkdir()
    assert found(model.rename(tmp_path / "Q8_0" / model.name)) == "mmproj-F16.gguf"


def test_among_several_models_only_a_name_decides(model, tmp_path):
    other = tmp_path / shutil.copy(model, tmp_path / "Writer-9B-Q8_0.gguf")
    mmproj(tmp_path / "mmproj-F16.gguf")
    with pytest.raises(MagError, match=r"another model: name it mmproj-Coder-9B-Q8_0\.gguf"):
        found(model)
    mmproj(tmp_path / "mmproj-Coder-9B-Q8_0.gguf")
    mmproj(tmp_path / "writer_9b.mmproj-f16.gguf")
    assert (found(model), found(other)) == (
        "mmproj-Coder-9B-Q8_0.gguf",
        "writer_9b.mmproj-f16.gguf",
    )


def test_one_that_is_named_for_a_model_that_is_gone_is_not_taken(model, tmp_path):
    mmproj(tmp_path / "mmproj-Writer-9B-F16.gguf", **{"general.name": "Writer 9B"})
    with pytest.raises(MagError, match="may belong to another model"):
        found(model)


def rewritten(path, edit):
    reader = gguf.GGUFReader(path)
    metadata = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    tensors = edit({tensor.name: tensor.data.copy() for tensor in reader.tensors})
    write_gguf(path, metadata, ((name, data, "F32") for name, data in tensors.items()))


def encoder_of(file):
    checkpoint = open_checkpoint(file)
    return find_encoder(checkpoint, trace(checkpoint).graph)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t | {"v.deepstack.0.fc1.bias": t["mm.0.bias"]}, "deepstack.*not supported"),
        (lambda t: {n: w for n, w in t.items() if n != "mm.2.bias"}, r"lacks tensor mm\.2\.bias"),
        (lambda t: t | {"mm.2.bias": t["mm.0.bias"]}, r"as \[256\], but its settings call for"),
    ],
)
def test_an_encoder_that_mag_cannot_follow_is_refused_by_name(tmp_path, edit, cause):
    _, file = tiny_vision_model(tmp_path, "qwen35")
    rewritten(file.with_name("mmproj-F32.gguf"), edit)
    with pytest.raises(NoVisionError, match=cause):
        encoder_of(file)


def test_the_first_published_smolvlm_files_have_two_names_swapped(tmp_path):
    _, file = tiny_vision_model(tmp_path, "smolvlm")

    def swapped(name):
        return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")

    rewritten(file.with_name("mmproj-F32.gguf"), lambda t: {swapped(n): w for n, w in t.items()})
    assert encoder_of(file).tower.tensors["v.blk.1.ffn_up.bias"].name == "v.blk.1.ffn_down.bias"
