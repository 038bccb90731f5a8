"""Packed experts that are damaged on disk are packed again, and change no logit."""

import os

import pytest

from mag import paths
from mag.kernels.ir import ops
from mag.kernels.ir.control import Sampling
from mag.kernels.runtime.backend import Split
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.kernels.runtime.step import Row
from tests.support.steps import GRAPH, TEXT

LAYERS = [op for op in GRAPH.ops if isinstance(op, ops.Experts)]


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x13" * 8)


def overwrite_unseen(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "overwritten": overwrite_unseen,
    "cut": lambda path: os.truncate(path, 100),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


@pytest.fixture
def load(backends, own_home):
    def load():
        split = Split(expert_caches={0: backends().expert_cache(LAYERS, "a model")})
        options = {"kv": "f16", "context": 64, "slots": 1, "split": split}
        executor = Executor(backends(), GRAPH, stand_ins(GRAPH), **options)
        executor.load()
        executor.pages.hold([0])
        executor.states.hold([0])
        return executor

    return load


def logits(executor):
    executor.tables.open(0, 0, Sampling())
    executor.forward([Row(0, TEXT[:60], False)], every_token=True)
    return executor.logits()[0, :60].clone()


def files():
    return sorted((paths.cache_dir() / "experts").glob("*/*"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_between_loads_is_repaired(load, damage):
    right = logits(load())
    for path in files():
        content = path.read_bytes()
        DAMAGE[damage](path)
        assert logits(load()).equal(right) and path.read_bytes() == content


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_while_loaded_changes_nothing(load, damage):
    executor, other = load(), load()  # as two servers share the files
    right = logits(executor)
    for path in files():
        DAMAGE[damage](path)
    assert logits(executor).equal(right) and logits(other).equal(right)


def test_sound_files_are_not_written_again(load):
    load()
    before = [path.stat().st_ino for path in files()]
    logits(load())
    assert [path.stat().st_ino for path in files()] == before


def test_what_a_killed_write_left_is_removed_once_it_is_old(load):
    load()
    old, new = (files()[0].with_name(f".{name}.mag-draft") for name in ("old", "new"))
    for draft in (old, new):
        draft.touch()
    os.utime(old, (0, 0))
    load()
    assert new.exists() and not old.exists()
