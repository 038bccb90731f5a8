import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.hf_checkpoint import weight_files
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


def in_shards(folder, *names):
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for number, name in enumerate(names):
        save_file(dict(tensors[number :: len(names)]), folder / name)
    return {name for name, _ in tensors}


@pytest.mark.parametrize("numbers", [(1, 2), (0, 1, 2)])
@pytest.mark.parametrize("stale", [True, False])
def test_whole_shards_load_beside_a_stale_index_or_none(folder, numbers, stale):
    names = in_shards(folder, *(f"model-0000{n}-of-00002.safetensors" for n in numbers))
    if stale:
        old = {f"t{n}": f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
        edit_json(folder / "model.safetensors.index.json", weight_map=old)
    assert open_checkpoint(folder).tensors.keys() == names


def test_other_shards_never_stand_in_for_some_that_are_missing(folder):
    in_shards(folder, *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2)))
    index, new = folder / "model.safetensors.index.json", "model-0000{}-of-00003.safetensors".format
    edit_json(index, weight_map={f"t{n}": new(n) for n in (1, 2, 3)})
    save_file({"t1": np.ones(2, np.float16)}, folder / new(1))
    with pytest.raises(MagError, match=r"00002-of-00003\.safetensors is missing"):
        open_checkpoint(folder)
    index.unlink()
    with pytest.raises(MagError, match="several sets of shards"):
        open_checkpoint(folder)
    for name in (new(1), "model-00002-of-00002.safetensors"):
        (folder / name).unlink()
    with pytest.raises(MagError, match="is missing"):
        open_checkpoint(folder)


def test_a_repository_s_own_shards_are_wanted_in_place_of_its_stale_index_s(folder):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map={"x": "gone.safetensors"})
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert [path.name for path in weight_files(folder, offered=["a.txt", *shards])] == shards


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
