"""Reserved addresses and mapped files."""

import platform
import subprocess
import sys

import numpy as np
import psutil
import pytest

from mag import paths
from mag.system import mapping
from mag.system.memory import Reservation

SIZE = 64 << 20


def test_more_than_ram_is_reserved_and_only_what_is_backed_is_taken():
    start = psutil.virtual_memory().total // SIZE * SIZE
    reserved = Reservation(2 * psutil.virtual_memory().total + SIZE)
    data = np.frombuffer(reserved.buffer, np.uint8)[start : start + 2 * SIZE]
    reserved.back(start, 2 * SIZE)
    data[:] = 7
    reserved.discard(start, SIZE)
    assert (data[SIZE:] == 7).all()
    reserved.back(start, SIZE)
    data[:SIZE] = 9
    del reserved  # the array keeps the addresses
    assert (data[0], data[-1]) == (9, 7)


def test_a_mapping_keeps_its_addresses_when_its_file_is_rewritten(tmp_path):
    (path := tmp_path / "experts").write_bytes(b"a" * 100_000)
    file = mapping.MappedFile(path, 100_000)
    data = np.frombuffer(file.buffer, np.uint8)
    file.rewrite(b"b" * 100_000, paths.write_atomically)
    for advise in (mapping.page_out, mapping.page_in):
        advise(data.ctypes.data + 5000, 50_000)
    assert data.tobytes() == path.read_bytes() == b"b" * 100_000


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="others keep no heap for a thread")
def test_with_one_heap_what_a_thread_has_freed_goes_back():
    script = """
import threading, psutil
from mag.system.memory import trim_heap, use_one_heap
def work():
    bytearray(30 << 20)  # glibc then keeps up to twice as much
    [bytearray(1 << 20) for _ in range(40)]
use_one_heap()
before = psutil.Process().memory_info().rss
(thread := threading.Thread(target=work)).start(), thread.join(), trim_heap()
print((psutil.Process().memory_info().rss - before) >> 20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 4
