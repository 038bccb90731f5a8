import os

import pytest

from mag.kernels import ops
from mag.kernels.planes import quantise
from mag.kernels.rig import Rig
from mag.kernels.weights import KV_LAYOUTS

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def gpu():
    from mag.kernels.triton.backend import TritonBackend

    backend = TritonBackend(0)
    yield backend
    backend.close()


@pytest.fixture(scope="session")
def interpreter():
    from tests.support.triton import Interpreted

    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, kernels run for real")
    return Interpreted()


@pytest.fixture(autouse=True)
def no_ties(monkeypatch):
    """A float16 value can lie midway between two 4-bit codes, and then either is right."""
    inputs = Rig._inputs

    def untied(self, *arguments, **options):
        given = inputs(self, *arguments, **options)
        for op in self._checked:
            if isinstance(op, ops.Attention | ops.Append) and op.v:
                planes = quantise(given[op.v], KV_LAYOUTS["k8v4"][1])
                nearest, step = planes.dequantise(), planes.scales.repeat_interleave(32, -1)
                tied = (nearest - given[op.v]).abs() > 0.499 * step.float()
                given[op.v] = nearest.half().float().where(tied, given[op.v])
        return given

    monkeypatch.setattr(Rig, "_inputs", untied)
