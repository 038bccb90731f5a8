"""Another program rewrites a model's files after they were opened."""

import gc
import os
import re
import shutil

import numpy as np
import psutil
import pytest
import torch

from mag import paths
from mag.errors import FileChangedError, MagError
from mag.formats import open_checkpoint, versions
from mag.library import summary_cache
from tests.support.convert import write_gguf
from tests.support.models import tiny_model

CPU = torch.device("cpu")


def scrambled(path):
    content = path.read_bytes()
    return content[:-64] + bytes(byte ^ 1 for byte in content[-64:])


def overwrite(path):
    path.write_bytes(scrambled(path))


def overwrite_and_backdate(path):
    before, content = path.stat(), scrambled(path)
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_a_twin_over(path):
    (twin := path.with_name("twin")).write_bytes(scrambled(path))
    shutil.copystat(path, twin)
    twin.replace(path)


def cut_short(path):
    os.truncate(path, 16)


def delete(path):
    path.unlink()


# Windows moves no file over an open one, and Wine shows a deleted one until it is closed.
posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX's names for files")
REWRITES = [overwrite, overwrite_and_backdate, pytest.param(rename_a_twin_over, marks=posix)]
CHANGES = [*REWRITES, cut_short, pytest.param(delete, marks=posix)]


@pytest.fixture(params=["gguf", "shards", "hf"])
def model(request, tmp_path):
    """What to open, and the last of its files of weights."""
    if request.param == "hf":
        return (folder := tiny_model(tmp_path, format="hf")), folder / "model.safetensors"
    tiny_model(tmp_path, shard_tensors=8 if request.param == "shards" else 0)
    files = sorted(tmp_path.glob("*.gguf"))
    return files[0], files[-1]


def contents(checkpoint):
    return {name: t.fetch(0, t.shape[0]).tobytes() for name, t in checkpoint.tensors.items()}


@pytest.mark.parametrize("change", CHANGES)
def test_no_tensor_is_read_from_another_version(model, change):
    checkpoint = open_checkpoint(model[0])
    assert not checkpoint.changed()
    change(model[1])
    assert checkpoint.changed()
    with pytest.raises(FileChangedError, match=model[1].name):
        contents(checkpoint)


@pytest.mark.parametrize("change", REWRITES)
def test_identity_differs_whenever_content_does(model, change):
    before = open_checkpoint(model[0])
    contents(before)
    assert open_checkpoint(model[0]).identity == before.identity
    change(model[1])
    assert open_checkpoint(model[0]).identity != before.identity


def test_weights_that_were_read_outlive_their_file(model):
    matrices = [t for t in open_checkpoint(model[0]).tensors.values() if len(t.shape) == 2]
    read = [t.weight().read(0, t.shape[0], CPU) for t in matrices]
    before = [planes.dequantise().clone() for planes in read]
    cut_short(model[1])
    assert all(planes.dequantise().equal(old) for planes, old in zip(read, before, strict=True))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [None, "tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizer_is_not_built_from_another_version(tmp_path, name, change):
    path = tiny_model(tmp_path, format="hf" if name else "gguf")
    checkpoint = open_checkpoint(path)
    change(path / name if name else path)
    assert checkpoint.changed()
    with pytest.raises(FileChangedError):
        checkpoint.tokenizer.decode([])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "chat_template.jinja"])
def test_a_side_file_that_changes_or_appears_is_noticed(tmp_path, name):
    folder = tiny_model(tmp_path, format="hf")
    checkpoint, template = open_checkpoint(folder), open_checkpoint(folder).tokenizer.chat_template
    (folder / "README.md").write_text("no part of the model")
    assert not checkpoint.changed()
    with (folder / name).open("a") as file:
        file.write(" " if name == "config.json" or file.tell() else "{}")
    assert checkpoint.changed() and open_checkpoint(folder).identity != checkpoint.identity
    assert checkpoint.tokenizer.chat_template == template


@posix
def test_a_link_that_is_pointed_elsewhere_is_noticed(tmp_path):
    (link := tmp_path / "current.gguf").symlink_to(tiny_model(tmp_path / "a"))
    checkpoint = open_checkpoint(link)
    before = contents(checkpoint)
    link.unlink()
    link.symlink_to(tiny_model(tmp_path / "b", seed=1))
    assert checkpoint.changed() and contents(checkpoint) == before


def test_a_write_during_a_read_is_noticed(model, monkeypatch):
    checkpoint, read = open_checkpoint(model[0]), versions.files.read_into

    def interrupted(*arguments):
        overwrite_and_backdate(model[1])
        return read(*arguments)

    monkeypatch.setattr(versions.files, "read_into", interrupted)
    with pytest.raises(FileChangedError):
        (last := [*checkpoint.tensors.values()][-1]).fetch(0, last.shape[0])


def test_samples_tell_files_apart_where_dates_say_nothing(tmp_path, monkeypatch):
    path, other = tiny_model(tmp_path), tiny_model(tmp_path / "other", seed=1)
    stamp = versions.Stamp(1, path.stat().st_size, 0, 0)
    monkeypatch.setattr(versions.Stamp, "of", lambda _: stamp)
    before = open_checkpoint(path).identity
    other.replace(path)
    assert open_checkpoint(path).identity != before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_long_header_and_a_large_tensor_are_read_in_pieces(tmp_path, device):
    words = [f"{i}" * (i % 23) for i in range(40_000)]
    values = np.random.default_rng(0).random((2100, 1056), np.float32)
    metadata = {"general.architecture": "x", "x.words": words, "x.after": 7}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", metadata, [("t", values, "F32")]))
    assert (checkpoint.config.get("words").read(), checkpoint.config.get("after")) == (words, 7)
    assert checkpoint.tensors["t"].fetch(3, 9999).tobytes() == values[3:].tobytes()
    weight, there = checkpoint.tensors["t"].weight(), torch.device(device)
    assert weight.read(3, 2100, there).codes.cpu().equal(torch.from_numpy(values[3:]))
    os.truncate(tmp_path / "m.gguf", 6 << 20)
    with pytest.raises(FileChangedError):
        weight.read(3, 2100, there)


def test_a_file_is_closed_with_its_checkpoint(model):
    assert open_checkpoint(model[0]).tokenizer.vocab_size
    gc.collect()
    assert str(model[1]) not in {file.path for file in psutil.Process().open_files()}


def test_a_kept_estimate_is_not_used_for_another_version(tmp_path):
    path = tiny_model(tmp_path)
    before, content = path.stat(), path.read_bytes()
    assert summary_cache.summary_of(path, 1, "f16", "q8")
    path.write_bytes(content.replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0llamb"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(MagError, match="llamb"):
        summary_cache.summary_of(path, 1, "f16", "q8")


def test_a_kept_estimate_with_a_damaged_digit_is_worked_out_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "mag"))
    right = summary_cache.summary_of(path := tiny_model(tmp_path), 1, "f16", "q8")
    [record] = (paths.cache_dir() / "demands").iterdir()
    text = record.read_text()
    record.write_text(re.sub(r'(parameters": )([1-9])', r"\g<1>9\2", text, count=1))
    assert record.read_text() != text
    assert summary_cache.summary_of(path, 1, "f16", "q8") == right
