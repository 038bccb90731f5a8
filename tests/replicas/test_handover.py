"""What replicas share: the folder in memory, and one disk store with one cap."""

import gc

import numpy as np
import pytest
import torch

from mag.engine.cache import disk_store
from mag.engine.cache.disk_store import DiskStore
from mag.engine.cache.units import CacheKind
from mag.replicas.handover import Handover
from mag.system.sharing import SHARED_MEMORY


@pytest.mark.skipif(SHARED_MEMORY is None, reason="needs a folder in RAM")
def test_a_killed_servers_folder_goes_and_a_living_ones_stays(tmp_path):
    living, left = Handover(tmp_path), tmp_path / "mag-prefixes-killed"
    left.mkdir()
    for folder in (living.folder, left):
        (folder / "a.prefix").touch()
    assert living.folder.stat().st_mode & 0o777 == 0o700
    Handover(tmp_path)
    gc.collect()
    assert list(tmp_path.iterdir()) == [living.folder]


def test_two_writers_at_once_keep_to_one_cap(tmp_path, monkeypatch):
    page, model = 1 << 16, DiskStore.model_key()
    one, other = (DiskStore(tmp_path, 5 * page // 2) for _ in range(2))

    def save(store, seed):
        tokens = np.full(64, seed, np.int32)
        entry = store.entry(model, CacheKind.KV, tokens, 0, page)
        store.write(entry, tokens, [torch.zeros(page, dtype=torch.uint8)])
        return entry

    def interrupted(*arguments):
        monkeypatch.undo()
        save(other, 2)
        disk_store.write_file(*arguments)

    oldest = save(one, 0)
    monkeypatch.setattr(disk_store, "write_file", interrupted)
    save(one, 1)
    assert len(list(tmp_path.iterdir())) == 2 and not oldest.path.exists()
