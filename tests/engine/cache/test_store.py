"""Items larger than a piece, and reads of a part, which tiny models never come to."""

import math
import os
from contextlib import closing

import numpy as np
import pytest
import torch

from mag.engine.cache import disk_store
from mag.engine.cache.disk_store import DiskStore
from mag.engine.cache.units import CacheKind
from mag.kernels.backends.select import open_backend

MODEL = DiskStore.model_key("a model")
TOKENS = np.arange(64 * 40, dtype=np.int32)


@pytest.fixture
def backend(device):
    with closing(open_backend(device)) as backend:
        yield backend


def noise(size):
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=size, dtype="u1"))


def test_any_range_of_pages_is_read_back_into_scattered_places(tmp_path, backend):
    page = 560 << 10
    data, store = backend.held(noise(39 * page)), DiskStore(tmp_path, 1 << 30)
    store.write(store.entry(MODEL, CacheKind.KV, TOKENS, 70, page), TOKENS, data.split(25 * page))
    ((entry, tokens),) = DiskStore(tmp_path, 1 << 30).scan(MODEL, [page, 0])
    targets = [backend.zeros([count * page], torch.uint8) for count in (1, 30, 2)]
    assert store.read(entry, 5, targets) and (tokens == TOKENS).all()
    assert torch.equal(torch.cat(targets), data[5 * page : 38 * page])


@pytest.mark.parametrize("damaged", [False, True])
def test_a_large_snapshot_is_checked_to_its_last_byte(tmp_path, backend, damaged):
    data, store = backend.held(noise((20 << 20) + 256)), DiskStore(tmp_path, 1 << 30)
    entry = store.entry(MODEL, CacheKind.STATE, TOKENS, len(TOKENS) - 1, len(data))
    store.write(entry, TOKENS, [data])
    if damaged:
        with entry.path.open("r+b") as file:
            file.seek(-1, 2)
            file.write(bytes([int(data[-1]) ^ 1]))
    target = backend.zeros(data.shape, data.dtype)
    assert store.read(entry, 0, [target]) == torch.equal(target, data) == (not damaged)
    assert entry.lost == damaged != entry.path.exists()


def test_many_writes_list_the_folder_seldom_and_two_writers_keep_the_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "_LISTING_SECONDS", math.inf)
    listings, listed, data = [], DiskStore._files, noise(256)
    monkeypatch.setattr(DiskStore, "_files", lambda store: listings.append(1) or listed(store))
    size = DiskStore(tmp_path, 0).entry(MODEL, CacheKind.STATE, TOKENS[:2], 1, 256).size
    stores = [DiskStore(tmp_path, 2000 * size) for _ in range(2)]
    for number in range(2200):
        store, tokens = stores[number % 2], TOKENS[:2] + number
        store.write(store.entry(MODEL, CacheKind.STATE, tokens, 1, 256), tokens, [data])
        assert number < 1990 or len(os.listdir(tmp_path)) <= 2000  # noqa: PTH208
    assert len(listings) < 2200 / 4 and len(list(tmp_path.iterdir())) > 1900


@pytest.mark.parametrize(("cap", "most"), [(64 << 20, 32), (256 << 20, 64)])
def test_small_files_are_bounded_in_number(tmp_path, monkeypatch, cap, most):
    monkeypatch.setattr(disk_store, "_FILES_ANYWAY", 32)
    store, entries = DiskStore(tmp_path, cap), []
    for number in range(100):
        tokens = TOKENS[:2] + number
        entries.append(store.entry(MODEL, CacheKind.STATE, tokens, 1, 256))
        store.write(entries[-1], tokens, [noise(256)])
        store.touch(entries[-1:])
    kept = [entry for entry in entries if entry.path.exists()]
    assert most - 2 <= len(kept) <= most and kept == entries[-len(kept) :]
    assert kept == [entry for entry in entries if not entry.lost]


def test_a_write_past_its_deadline_leaves_nothing(tmp_path):
    store = DiskStore(tmp_path, 1 << 30)
    entry = store.entry(MODEL, CacheKind.STATE, TOKENS, len(TOKENS) - 1, 256)
    store.write(entry, TOKENS, [noise(256)], deadline=iter([1e18, 0]).__next__)
    assert entry.lost and not list(tmp_path.iterdir())
