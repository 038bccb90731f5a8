"""Offsets, dates, replacement, privacy and locks mean the same on every system."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mag import paths
from mag.agents import user_files
from mag.database import Database
from mag.formats.versions import Stamp
from mag.system import files, locks, private
from tests.support.access import is_private


def test_threads_share_a_descriptor_and_bytes_stay_as_they_are(tmp_path):
    pieces = [bytes([n]) * 500 + b"\r\n\x1a\n" for n in range(64)]
    size, descriptor = len(pieces[0]), private.create(tmp_path / "file")
    with ThreadPoolExecutor(4) as threads:
        write = lambda n: files.write_at(descriptor, memoryview(pieces[n]), n * size)  # noqa: E731
        list(threads.map(write, reversed(range(64))))
        read = list(threads.map(lambda n: files.read_at(descriptor, size, n * size), range(64)))
    assert read == pieces and (tmp_path / "file").read_bytes() == b"".join(pieces)
    assert files.read_at(descriptor, 10, 64 * size - 2) == b"\x1a\n"
    assert files.read_at(descriptor, 10, 5 << 30) == b""
    os.close(descriptor)


def test_an_open_file_is_still_read_once_renamed_and_deleted(tmp_path):
    (path := tmp_path / "größe 模型").write_bytes(b"weights")
    descriptor = files.open_to_read(path)
    path.rename(tmp_path / "other").unlink()
    assert files.read_at(descriptor, 7, 0) == b"weights"
    os.close(descriptor)


def test_a_write_shows_though_the_date_is_set_back(tmp_path):
    (path := tmp_path / "file").write_bytes(b"one")
    before = Stamp.of(path)
    before.wait_out_tick()
    assert abs(before.changed - time.time_ns()) < 3600e9
    path.write_bytes(b"two")
    os.utime(path, ns=(before.modified, before.modified))
    assert Stamp.of(path).modified == before.modified and Stamp.of(path) != before


def test_a_file_is_replaced_though_a_reader_has_it_open(tmp_path):
    """As the server has keys.json at each request."""
    (path := tmp_path / "keys.json").write_bytes(b"old")
    closing = threading.Timer(0.1, path.open("rb").close)
    paths.write_atomically(path, b"new\n", lambda _: closing.start())
    closing.join()
    assert path.read_bytes() == b"new\n" and list(tmp_path.iterdir()) == [path]


def test_two_writers_both_append(tmp_path):
    both = [private.open_to_append(tmp_path / "log") for _ in range(2)]
    for number in range(4):
        os.write(both[number % 2], b"%d\n" % number)
    list(map(os.close, both))
    assert (tmp_path / "log").read_bytes() == b"0\n1\n2\n3\n"


def test_what_mag_stores_is_private_in_a_folder_that_is_not(tmp_path):
    umask = os.umask(0o022)
    try:
        (shared := tmp_path / "shared").mkdir()
        (usual := shared / "usual").write_bytes(b"{}")
        paths.write_atomically(shared / "keys.json", b"{}")
        os.close(private.open_to_append(shared / "log"))
        private.make_folder(shared / "prefixes")
        user_files.write(usual, b"no key", user_files.mode_of(usual))
        assert not is_private(usual)
        user_files.write(usual, b"a key", 0o600)
        Database(shared / "history", 1, ["CREATE TABLE t (x)"]).run(lambda _: 0, create=True)
    finally:
        os.umask(umask)
    made = {path.name: is_private(path) for path in shared.iterdir()}
    assert made == dict.fromkeys(("usual", "keys.json", "log", "prefixes", "history"), True)


@pytest.mark.skipif(sys.platform != "win32", reason="only there do disks say so")
def test_no_secret_is_stored_on_a_disk_without_access_lists(tmp_path, monkeypatch):
    monkeypatch.setattr("mag.system.win32.GetVolumeInformation", lambda *_: True)  # as on exFAT
    with pytest.raises(OSError, match="every account can read that disk"):
        paths.write_atomically(tmp_path / "keys.json", b"{}")
    assert not list(tmp_path.iterdir())
    paths.write_atomically(tmp_path / "models.json", b"{}", secret=False)


def test_a_lock_lasts_until_its_descriptor_is_closed(tmp_path):
    first, second = (os.open(tmp_path / "lock", os.O_CREAT | os.O_RDWR) for _ in range(2))
    locks.lock(first)
    with pytest.raises(BlockingIOError):
        locks.lock(second)
    os.close(first)
    locks.lock(second)
    os.close(second)
