"""Packed weights are saved for the next load, which gets the same bytes whatever befell them."""

import os
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from mag import LLM, paths
from mag.kernels.backends.cpu import packing, saved_weights
from mag.kernels.runtime.backend import Saving
from mag.kernels.runtime.loading import load_weights, matrices
from tests.support.models import tiny_model
from tests.support.steps import GRAPH

ROOMY = Saving("one", 1 << 30)


@pytest.fixture
def packed(own_home, monkeypatch):
    """The weights that have been packed."""
    seen, pack = [], packing.pack
    monkeypatch.setattr(saved_weights, "LEAST_BYTES", 0)
    monkeypatch.setattr(saved_weights, "_SPARE_BYTES", 0)
    monkeypatch.setattr(packing, "pack", lambda w, *rest: seen.append(w) or pack(w, *rest))
    return seen


@pytest.fixture
def load(backends, packed):
    def load(saving=ROOMY):
        packed.clear()
        return load_weights(backends(), GRAPH, saving=saving)

    return load


def folders():
    return set(paths.cache_dir().glob("weights/*"))


def test_a_second_load_packs_nothing_and_gets_the_same_bytes(load, packed):
    first = load()
    assert packed == matrices(GRAPH)
    second = load()
    assert packed == [] and all(torch.equal(first[w], second[w]) for w in first)


@pytest.mark.parametrize("damage", ["flipped", "cut", "longer", "empty", "swapped", "a folder"])
def test_a_damaged_file_is_packed_again(load, packed, damage):
    load()
    [folder] = folders()
    sizes = sorted((file.stat().st_size, file) for file in folder.iterdir())
    file, twin = next((a, b) for (m, a), (n, b) in pairwise(sizes) if m == n)
    sound = file.read_bytes()
    changed = {"flipped": bytes([sound[0] ^ 1]) + sound[1:], "cut": sound[:-9], "empty": b""}
    changed |= {"longer": sound + b"\0", "swapped": twin.read_bytes()}
    file.unlink()
    file.write_bytes(changed[damage]) if damage in changed else file.mkdir()
    weight = GRAPH.weights[int(file.name)]
    assert load()[weight].numpy().tobytes() == sound[:-4] and packed == [weight]
    assert file.is_dir() or file.read_bytes() == sound


def test_other_weights_get_their_own_files_and_the_oldest_make_way(load, packed):
    load()
    [oldest] = folders()
    room = int(2.5 * sum(file.stat().st_size for file in oldest.iterdir()))
    os.utime(oldest, (0, oldest.stat().st_mtime - 60))
    for identity in ("two", "three"):
        load(Saving(identity, room))
        assert packed == matrices(GRAPH)
    assert len(folders()) == 2 and oldest not in folders()


@pytest.mark.parametrize("disk", [0, GRAPH.weight_bytes - 1])
def test_nothing_is_saved_past_the_cap(load, disk):
    load(replace(ROOMY, disk_bytes=disk))
    assert folders() == set()


def test_a_full_disk_and_an_unusable_folder_cost_only_time(load, packed, monkeypatch, caplog):
    (paths.cache_dir() / "weights").touch()
    load()
    assert packed == matrices(GRAPH) and caplog.text.count("are not saved") == 1
    (paths.cache_dir() / "weights").unlink()
    monkeypatch.setattr(saved_weights, "_SPARE_BYTES", 1 << 60)
    load()
    assert [list(folder.iterdir()) for folder in folders()] == [[]]


def test_a_model_is_packed_again_only_when_its_files_or_its_quantisation_change(packed, tmp_path):
    folder = tiny_model(tmp_path, "llama", "hf")

    def reply(**options):
        packed.clear()
        with LLM(str(folder), device="cpu", tune=False, **options) as llm:
            messages = [{"role": "user", "content": "Hello"}]
            return llm.chat(messages, max_tokens=8, temperature=0).text, bool(packed)

    text, fresh = reply()
    assert fresh and reply() == (text, False)
    assert reply(quantize="q4")[1] and reply(disk="off") == (text, True)
    os.utime(next(folder.glob("*.safetensors")))
    assert reply() == (text, True)
