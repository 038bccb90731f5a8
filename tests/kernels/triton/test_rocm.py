"""The calls to HIP, against a C library with HIP's signatures that checks what it is given."""

import ctypes
import subprocess
from types import SimpleNamespace

import pytest

from mag.errors import MagError, OutOfMemoryError
from mag.kernels.backends.cpu.build import find_compiler
from mag.kernels.backends.triton.backend import TritonBackend
from mag.kernels.backends.triton.driver.rocm import HipMemory

FAR, GRANULE = 0x7F12_3400_0000, 2 << 20
SOURCE = f"""
#include <stddef.h>
typedef struct {{ int type, id; }} Place;
typedef struct {{ int type, handles; Place place; void *windows; char flags[4]; }} Properties;
typedef struct {{ Place place; int flags; }} Access;
typedef unsigned long long Flags;
#define FAR ((void *){FAR})
static int ours(const Properties *p) {{ return p->type == 1 && p->place.id == 3; }}
int left = 1;
int hipMemGetAllocationGranularity(size_t *size, const Properties *p, int least) {{
    return *size = 4096, !ours(p);
}}
int hipMemAddressReserve(void **at, size_t size, size_t alignment, void *hint, Flags flags) {{
    return *at = FAR, size != 1ull << 36 || hint || flags;
}}
int hipMemCreate(void **handle, size_t size, const Properties *p, Flags flags) {{
    return *handle = FAR + 1, left-- > 0 ? size != {GRANULE} || !ours(p) : 2;
}}
int hipMemMap(void *at, size_t size, size_t offset, void *handle, Flags flags) {{
    return at != FAR || offset || handle != FAR + 1;
}}
int hipMemRelease(void *handle) {{ return handle != FAR + 1; }}
int hipMemSetAccess(void *at, size_t size, const Access *access, size_t count) {{
    return at != FAR || access->place.id != 3 || access->flags != 3 || count != 1;
}}
int hipMemUnmap(void *at, size_t size) {{ return at != FAR || size != {GRANULE}; }}
"""


def test_ranges_are_reserved_and_backed_and_failures_are_named(tmp_path):
    library = tmp_path / "hip.so"
    command = [*find_compiler()[0], "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    memory = HipMemory(ctypes.CDLL(str(library)), 3)
    assert (memory.granule, memory.reserve(1 << 36)) == (GRANULE, FAR)
    for call in (memory.map, memory.allow, memory.unmap):
        call(FAR)
    with pytest.raises(OutOfMemoryError):
        memory.map(FAR)
    with pytest.raises(MagError, match=r"hipHostMalloc failed \(missing\): update ROCm"):
        memory.pin(1)


@pytest.mark.parametrize(
    ("unified", "gfx", "ram", "free"),
    [(False, "", 90, 40), (True, "", 90, 90), (True, "gfx1151", 90, 40), (True, "gfx1151", 9, 9)],
)
def test_unified_memory_is_free_only_as_far_as_the_host_s_is(monkeypatch, unified, gfx, ram, free):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (40, 128))
    monkeypatch.setattr("mag.kernels.backends.triton.backend.available_memory", lambda: ram)
    backend = SimpleNamespace(device=0, unified=unified, card=SimpleNamespace(gfx=gfx))
    assert TritonBackend.free_bytes(backend) == free
