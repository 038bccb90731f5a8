"""A new op is a file in `ops` and one in each backend, with its C for the CPU. No more."""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import mag
from mag.kernels.backends.cpu.build import find_compiler

ROOT = Path(mag.__file__).parents[1]
NEW_FILES = {
    "ir/ops/cube.py": """
from dataclasses import dataclass
from mag.kernels.ir.ops.base import Case, Op, Value

@dataclass(frozen=True, eq=False)
class Cube(Op):
    out: Value
    x: Value

    tag = "cube"

    @classmethod
    def of(cls, x):
        return cls(x.like(), x)

    def reference(self, s, v):
        return {self.out: v[self.x] ** 3}

    @classmethod
    def cases(cls):
        return {"cube": Case(cls.of(Value(64)))}
""",
    "backends/cpu/cube.py": """
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir.ops.cube import Cube

@LOWERINGS.register(Cube)
def lower(b, op):
    return [b.launch("Cube", **b.own("out x"), width=op.x.width)]
""",
    "backends/cpu/c/cube.c": """
typedef struct {
    Rows rows;
    float *out;
    const float *x;
    int64_t width;
} Cube;

static void cube_row(const void *context, int64_t row) {
    const Cube *op = context;
    for (int64_t i = row * op->width; i < (row + 1) * op->width; i++)
        op->out[i] = op->x[i] * op->x[i] * op->x[i];
}

static void run_Cube(Pool *pool, const Cube *op) { each_row(pool, op, op->width, cube_row); }
""",
    "backends/triton/cube.py": """
import triton
import triton.language as tl
from mag.kernels.ir.ops.cube import Cube
from mag.kernels.backends.triton.core.registry import LOWERINGS

@triton.jit
def cube(out, x, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    y = tl.load(x + at).to(tl.float32)
    tl.store(out + at, y * y * y)

@LOWERINGS.register(Cube)
def lower(op, site):
    site.launch(cube, (site.shape.rows,), out=op.out, x=op.x, WIDTH=op.x.width)
""",
    "backends/mlx/cube.py": """
from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.ir.ops.cube import Cube

@LOWERINGS.register(Cube)
def lower(s, op):
    s[op.out] = s[op.x] ** 3
""",
}
USE = """
import os, sys
os.environ["TRITON_INTERPRET"] = "1"
from mag.kernels.planning.cost import step_cost
from mag.kernels.planning.fusion import fuse
from mag.kernels.ir.graph import Shape, Tracer
from mag.kernels.ir.ops.cube import Cube
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.weights import F32

t = Tracer()
x = t.embed(matrix(F32, 300, 64, gain=8))
cube = Cube.of(t.linear(x, matrix(F32, 64, 64)))
graph = t.finish(t.add(x, t.record(cube)), random_norm(64), matrix(F32, 300, 64))
step = Shape(1, 1), 0, "f16"
assert step_cost(fuse(graph), *step).bytes > cube.cost(*step).bytes == 256
assert "torch" not in sys.modules

from mag.kernels.ir import reference
from mag.kernels.checks import verdicts
from mag.kernels.backends.cpu.backend import CpuBackend
from tests.support import steps

backends = [CpuBackend(instruction_set="plain", threads=1)]
if "triton" in sys.argv:
    from tests.support.triton import Interpreted
    backends.append(Interpreted())
if "mlx" in sys.argv:
    from mag.kernels.backends.mlx.backend import MlxBackend
    backends.append(MlxBackend())
verdicts.CASES = {"cube": verdicts.CASES["cube"]}
want = reference.ReferenceSession().forward(graph, steps.TEXT[:5])
for backend in backends:
    assert next(verdicts.verdicts(backend)).passed, backend.name
    got = steps.read(steps.executor_on(backend, graph=graph), steps.TEXT[:5], 5)
    assert steps.errors(got, want).max() < 2e-3, backend.name
    print(backend.name)
"""


def test_a_new_op_is_traced_costed_checked_and_run_on_every_backend(tmp_path, monkeypatch):
    compiler = shlex.join(find_compiler()[0])
    monkeypatch.setenv("CC", shlex.join(["sh", "-c", f'{compiler} "$@" -O0', "cc"]))  # quicker
    shutil.copytree(ROOT / "mag", tmp_path / "mag")
    for name, source in NEW_FILES.items():
        (tmp_path / "mag" / "kernels" / name).write_text(source)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    others = [name for name in ("triton", "mlx") if importlib.util.find_spec(name)]
    command = [sys.executable, "-c", USE, *others]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.split() == ["cpu", *others]
