import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from tests.support.models import edit_json, tiny_model


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path, format="hf")


def safetensors(**entry):
    header = json.dumps({"t": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(8)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", b"{", "does not parse"),
        ("config.json", b"[" * 100_000, "does not parse"),
        ("config.json", b"[]", "not an object"),
        ("config.json", b"{}", "lacks the setting model_type"),
        ("model.safetensors", b"\xff" * 64, "declares a header"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.safetensors", safetensors()[:-1], "cut short"),
        ("model.safetensors", safetensors(shape=[3]), "does not fit its shape"),
        ("model.safetensors", safetensors(data_offsets=[-8, 0]), "malformed"),
        ("model.safetensors", safetensors(dtype="F8_E4M3"), "'t' of type 'F8_E4M3'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_by_name(folder, file, content, cause):
    (folder / file).write_bytes(content)
    with pytest.raises(MagError, match=f"{file}.*{cause}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(MagError, match=file):
        open_checkpoint(folder).tokenizer.decode([])


def test_an_index_names_files_beside_it_that_exist(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map={"x": "a.safetensors", "y": "b.safetensors"})
    with pytest.raises(MagError, match=r"b\.safetensors is missing"):
        open_checkpoint(folder)
    save_file({"y": np.ones(2, np.float16)}, folder / "b.safetensors")
    assert {"y", "lm_head.weight"} <= open_checkpoint(folder).tensors.keys()
    edit_json(index, weight_map={"x": "../a.safetensors"})
    with pytest.raises(MagError, match="not the name of a file beside it"):
        open_checkpoint(folder)


def test_a_quantised_release_is_refused(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(MagError, match="quantised with 'awq'"):
        open_checkpoint(folder)


def test_quantize_changes_label_and_identity(folder):
    checkpoints = [open_checkpoint(folder, quantize) for quantize in ("none", "q8", "q4")]
    assert [checkpoint.quant for checkpoint in checkpoints] == ["F32", "q8", "q4"]
    assert len({checkpoint.identity for checkpoint in checkpoints}) == 3
    with pytest.raises(MagError, match="unknown quantisation 'q3'"):
        open_checkpoint(folder, "q3")


def test_generation_config_gives_sampling_defaults_and_stops(folder):
    path = folder / "generation_config.json"
    edit_json(path, temperature=0.7, top_k=20, top_p="high", eos_token_id=[7, 10**9])
    checkpoint = open_checkpoint(folder)
    assert checkpoint.sampling_defaults == {"temperature": 0.7, "top_k": 20}
    assert checkpoint.tokenizer.stop_ids == {7, 257, 259}
    edit_json(path, do_sample=False)
    assert open_checkpoint(folder).sampling_defaults["temperature"] == 0


def test_the_template_comes_from_any_of_its_places(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert open_checkpoint(folder).tokenizer.chat_template == "usual"
    (folder / "chat_template.jinja").write_text("its own file")
    assert open_checkpoint(folder).tokenizer.chat_template == "its own file"


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    folder = tiny_model(tmp_path, format="hf", settings={"vocab_size": 260})
    with pytest.raises(MagError, match="264 tokens for a model of 260"):
        open_checkpoint(folder).tokenizer.decode([])


def test_a_special_token_that_only_the_tokenizers_config_has_is_one_token(tmp_path):
    folder = tiny_model(tmp_path, format="hf", settings={"vocab_size": 288})
    declared = {"264": {"content": "<|new|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared)
    tokenizer = open_checkpoint(folder).tokenizer
    assert tokenizer.encode("<|new|>", special=True) == [264] and 264 in tokenizer.control_ids
    assert tokenizer.encode("<|new|>", special=False) == list(b"<|new|>")


def test_tokenizer_files_that_disagree_are_refused(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"257": {"content": "<x>"}})
    with pytest.raises(MagError, match="token 257 is '<x>'"):
        open_checkpoint(folder).tokenizer.decode([])
