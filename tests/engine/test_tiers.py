"""Prefixes come back from RAM and from disk as they left, or are a plain miss."""

import errno
import os
import stat

import pytest

from mag.engine.commands import Release, Unload
from tests.support.engines import (
    ask,
    assert_as_cold,
    assert_pages_add_up,
    inside,
    runner_of,
    send_together,
    settle,
    state_of,
    until,
    words,
)

PROMPT = words(700)


def converse(engine):
    """Two turns and a branch, so that the tree has several nodes. Gives the next turn's prompt."""
    history = PROMPT + ask(engine, PROMPT, resume_points=(300,)).tokens + words(30, 1)
    ask(engine, [*PROMPT[:333], 1, *words(40, 2)])
    return history + ask(engine, history).tokens + words(21, 3)


def release(engine):
    engine.command(Release())
    return settle(engine).memory


def test_a_prefix_comes_back_from_ram(serve, family, device):
    engine = serve(family, device, ram=1 << 30, disk=0)
    prompt = converse(engine)
    memory = release(engine)
    assert (memory.evictable, memory.disk) == (0, 0) and memory.ram > 0
    assert assert_as_cold(engine, prompt).cached == len(prompt) - 22
    assert assert_as_cold(engine, [*PROMPT[:333], 1, *words(40, 2)]).cached == 373
    assert_pages_add_up(engine)


@pytest.mark.parametrize("ram", [0, 150_000])
def test_a_prefix_comes_back_from_disk(serve, family, device, ram):
    engine = serve(family, device, ram=ram)
    prompt = converse(engine)
    release(engine)
    ask(engine, words(3000, 9), 1)
    memory = release(engine)
    assert memory.evictable == 0 and memory.ram <= ram and memory.disk > 0
    assert assert_as_cold(engine, prompt).cached == len(prompt) - 22
    assert_pages_add_up(engine)


def test_a_session_resumes_after_an_unload_and_after_a_restart(serve, family, device):
    engine = serve(family, device)
    prompt = converse(engine)
    engine.command(Unload())
    until(lambda: state_of(engine) == "unloaded")
    reply = assert_as_cold(engine, prompt)
    assert reply.cached == len(prompt) - 22
    engine.stop()
    engine, prompt = serve(family, device), prompt + reply.tokens + words(5)
    assert assert_as_cold(engine, prompt).cached == len(prompt) - 6
    assert assert_as_cold(engine, [*PROMPT[:300], 3, 4]).cached == 300
    assert_pages_add_up(engine)


def test_siblings_restore_their_opening_once(serve, family):
    engine = serve(family)
    ask(engine, PROMPT, 1)
    engine.stop()
    engine, prompts = serve(family), [[*PROMPT, i, i] for i in range(4)]
    for prompt, reply in zip(prompts, send_together(engine, prompts, logprobs=5), strict=True):
        assert assert_as_cold(engine, prompt, warm=reply).cached >= 700
    assert_pages_add_up(engine)


def test_saved_prefixes_belong_to_one_model_and_kv_type(serve, local_model):
    engine = serve()
    ask(engine, PROMPT)
    engine.stop()
    assert ask(serve(kv="k8v4"), PROMPT).cached == 0
    engine = serve()
    engine.add_model(local_model("llama", seed=1))
    assert ask(engine, PROMPT).cached == 0


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "version": lambda path: flip(path, 8),
    "length": lambda path: flip(path, 46),
    "tokens": lambda path: flip(path, 100),
    "payload": lambda path: flip(path, -3000),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("when", ["before the load", "after the load"])
def test_a_damaged_entry_is_a_miss(serve, family, store_folder, when, caplog):
    engine = serve(family)
    for seed, damage in enumerate(DAMAGE.values()):
        prompt, older = [seed, *words(199)], set(store_folder.glob("*"))
        ask(engine, prompt, 1)
        engine.command(Unload())
        until(lambda: state_of(engine) == "unloaded")
        if when == "after the load":
            engine.load()
        for path in set(store_folder.glob("*")) - older:
            damage(path)
        assert assert_as_cold(engine, prompt).cached == 0
        assert_pages_add_up(engine)
        release(engine)
    assert engine.snapshot.error is None and "is dropped, to be computed again" in caplog.text


def test_what_a_crash_left_half_written_is_removed(serve, store_folder):
    store_folder.mkdir()
    for name in ("crashed", "writing"):
        (store_folder / f"{name}.partial").write_bytes(b"half")
    os.utime(store_folder / "crashed.partial", (0, 0))
    os.utime(store_folder / "writing.partial", (2**32, 2**32))
    assert ask(serve(), PROMPT).finished.reason == "length"
    assert [path.name for path in store_folder.iterdir()] == ["writing.partial"]


def test_prefixes_that_the_store_has_let_go_leave_the_tree(serve):
    engine = serve(disk=100_000)
    for seed in range(12):
        ask(engine, [seed, *words(200)], 1)
        release(engine)
    nodes = runner_of(engine).cache.tree.nodes
    until(lambda: inside(engine, lambda: all(node.kv for node in nodes)))
    assert 0 < len(nodes) < 12


def test_a_full_disk_is_a_miss(serve, family, store_folder, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    engine = serve(family)
    ask(engine, PROMPT)
    assert release(engine).disk == 0 and not list(store_folder.iterdir())
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1
    assert assert_as_cold(engine, PROMPT).cached == 0
    assert_pages_add_up(engine)


def test_a_store_that_cannot_be_made_is_a_miss(serve, store_folder):
    store_folder.write_text("a file is in the way")
    engine = serve()
    ask(engine, PROMPT)
    release(engine)
    assert assert_as_cold(engine, PROMPT).cached == 0


def test_the_store_is_private_and_keeps_the_latest_within_its_cap(serve, store_folder):
    engine, cap = serve(disk=300_000), 300_000
    for seed in range(8):
        ask(engine, [seed, *PROMPT], 1)
        release(engine)
    files = list(store_folder.iterdir())
    assert (
        cap / 2 < sum(path.stat().st_size for path in files) == engine.snapshot.memory.disk <= cap
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in [store_folder, *files]} == {0o700, 0o600}
    assert [ask(engine, [seed, *PROMPT], 1).cached for seed in (7, 0)] == [700, 0]


def test_a_stop_saves_the_latest_where_not_all_fits(serve):
    engine = serve(disk=300_000)
    for seed in range(8):
        ask(engine, [seed, *PROMPT], 1)
    engine.stop()
    engine = serve()
    assert [ask(engine, [seed, *PROMPT], 1).cached for seed in (7, 0)] == [700, 0]


def test_with_the_store_off_nothing_is_written(serve, store_folder):
    engine = serve(disk=0)
    ask(engine, PROMPT)
    assert release(engine).evictable == 0
    engine.stop()
    assert not store_folder.exists()


def test_a_prefix_that_has_long_been_unused_leaves_the_device(serve, monkeypatch):
    engine = serve()
    ask(engine, PROMPT)
    assert settle(engine).memory.evictable > 0
    inside(engine, lambda: monkeypatch.setattr("mag.engine.lifecycle.pressure._STALE_SECONDS", 0))
    until(lambda: engine.snapshot.memory.evictable == 0)
    assert ask(engine, PROMPT).cached == 699
