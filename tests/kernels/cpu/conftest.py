from functools import cache

import pytest

from mag.kernels.backends.cpu.backend import CpuBackend


@pytest.fixture(scope="session")
def backends():
    """Opens a backend once for each set of options. Three threads give shares that are uneven."""
    opened = []

    @cache
    def open_one(instruction_set=None, activations="auto", threads=3):
        opened.append(CpuBackend(activations, instruction_set=instruction_set, threads=threads))
        return opened[-1]

    yield open_one
    for backend in opened:
        backend.close()
