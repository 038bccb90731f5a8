"""Kernels compile for cards that are not here, and fit their shared memory."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import triton

import mag.kernels.backends.triton
from mag import paths
from mag.errors import MagError
from mag.hardware import usable_threads
from mag.kernels.backends.triton import backend
from mag.kernels.backends.triton.core.cuda_source import CudaLaunch
from mag.kernels.backends.triton.driver.binary import SOURCES
from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.checks.cases import CASES
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from tests.kernels.triton.test_bands import ALIKE
from tests.support.steps import GRAPHS
from tests.support.triton import CARDS, TARGETS, Interpreted

DECODE, VERIFY, PREFILL = Shape(1, 1), Shape(1, 8, True, True), Shape(1, 1024)
QUICK_MALLOC = ":".join(  # for the compiler's processes
    f"glibc.malloc.{each}"
    for each in ("tcache_count=2000", "top_pad=67108864", "mxfast=0", "hugetlb=1")
)
BOTH = (
    "embed-q4k norm swiglu add last route conv linear-q6k linear-merged linear-bias-fused experts-k"
)
STEPS = {
    DECODE: f"{BOTH} attention-k8v4 attention-wide attention-512 delta-wide scan-wide window-wide"
    " every-function add-scaled linear-chain join blend pick-among route-sigmoid"
    " linear-router linear-beside-top-k experts-biased token-ids indexer sparse-k8v8"
    " mix-streams add-to-streams-normed heads-q8 experts-compact adapter-number ngram-embedding",
    VERIFY: "linear-bias attention-wide delta-wide temperature mean-pooling packed-rotation",
    PREFILL: f"{BOTH} attention-k8v4 attention-wide attention-512 delta-wide scan-wide"
    " sinks-window latent-wide linear-q2k unpack-inputs packed-both-ways packed-causal indexer",
}


RIVALS = "linear-q6k", "experts-k", "attention-k8v4", "delta-wide"


EXPANDING = {"expand", "expand_window", "attend_window"}


def kernel_names():
    """Everything that the backend's source launches for an op that is wholly on the card."""
    folder = Path(mag.kernels.backends.triton.__file__).parent
    sources = set(folder.rglob("*.py")) - {
        folder / "moe" / n for n in ("offload.py", "cpu_share.py")
    }
    launched = re.compile(r'site\.launch(?:_cuda)?\(\s*"?(\w+)"?,')
    return {name for path in sources for name in launched.findall(path.read_text())}


def test_the_list_of_kernels_and_the_fingerprint_reach_into_every_folder(tmp_path, monkeypatch):
    assert {"begin", "sample", "experts_down"} <= kernel_names()
    shutil.copytree(Path(backend.__file__).parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(backend, "__file__", str(tmp_path / "backend.py"))
    card = SimpleNamespace(_gpu=SimpleNamespace(name="A card"))
    sources, fingerprints = [*tmp_path.glob("*/*.py"), *tmp_path.glob("*/*.cu*")], set()
    for source in sources:
        source.write_text(source.read_text() + "#")
        fingerprints.add(backend.TritonBackend.fingerprint.func(card))
    assert len(fingerprints) == len(sources) > 30


def variants(card):
    for shape, names in STEPS.items():
        unbiased = [ALIKE] * (shape == VERIFY)
        own = [case.op for case in Interpreted(card).own_cases().values() if shape == DECODE]
        graph = Graph((*(CASES[name].op for name in names.split()), *unbiased, *own), wide(3001))
        executor = Executor(
            Interpreted(card), graph, stand_ins(graph), kv="k8v4", context=4096, slots=1
        )
        for op in (op for op in graph.ops if op.on_host):
            pinned = executor.backend.pinned_table(op, lambda: None)
            executor.runtime.home.pinned_tables[op.table] = pinned
        for op in (ops.PrepareBatch(), *graph.ops, ops.Sample(graph.logits)):
            configs = executor.backend.candidates(op, shape, "k8v4")
            rivals = card.cuda_c and op in [CASES[name].op for name in RIVALS]
            rivals |= card.cuda_c and shape == DECODE and op is CASES["attention-wide"].op
            for config in [configs[0], configs[-1]][: 1 + rivals]:  # the last is Triton's
                launches, _ = executor.runtime.home.lower([op], shape, op.inputs, config)
                yield from (launch.variant for launch in launches[0])


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_fits(target, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", QUICK_MALLOC)
    card = CARDS[target]
    compiler = Compiler(
        card.target, min(usable_threads(), 4), lambda _, binary: binary.shared_bytes
    )
    futures = {variant: compiler.submit(variant) for variant in variants(card)}
    too_large = [v.name for v, future in futures.items() if future.result() > card.shared_bytes]
    compiler.close()
    assert too_large == []
    missing = kernel_names() - {variant.name for variant in futures}
    cuda_c = {path.stem for path in SOURCES.glob("*.cu")}
    unused = (set() if card.cuda_c else cuda_c) | (set() if card.roomy else EXPANDING)
    assert missing == unused | ({"attend_decode"} if card.gfx else set())


@pytest.mark.parametrize("shape", [Shape(4, 1), Shape(32, 1), Shape(64, 1), PREFILL])
def test_every_candidate_in_cuda_c_fits(shape):
    hopper, sizes = Interpreted(CARDS["sm_90"]), []
    products = [c.op for c in CASES.values() if isinstance(c.op, ops.Linear | ops.Experts)]
    graph = Graph(tuple(products), wide(32))
    executor = Executor(hopper, graph, stand_ins(graph), kv="f16", context=4096, slots=64)
    for op in products:
        for config in hopper.candidates(op, shape, "f16"):
            launches = chain(*executor.runtime.home.lower([op], shape, op.inputs, config)[0])
            sizes += [it.variant.shared_bytes for it in launches if isinstance(it, CudaLaunch)]
    assert 0 < max(sizes) <= CARDS["sm_90"].shared_bytes


@pytest.mark.parametrize(
    "steps", [(ops.Sample(wide(3001)),), (ops.PrepareBatch(1), CASES["embed-ids"].op)]
)
def test_a_launch_that_waits_its_turn_follows_a_write_to_the_batch(steps):
    graph = Graph(steps, wide(3001))
    hopper = Interpreted(CARDS["sm_90"])
    executor = Executor(hopper, graph, stand_ins(graph), kv="f16", context=64, slots=1)
    *_, writer, follower = chain(*executor.runtime.home.lower(steps, VERIFY, steps[-1].inputs)[0])
    assert writer.variant.name in ("accept", "begin")
    assert "launch_pdl" not in dict(follower.variant.options)


def test_a_kernel_that_fails_to_compile_is_named():
    compiler = Compiler("sm_90", 1, lambda _, binary: binary.shared_bytes)
    broken = next(variants(CARDS["sm_90"]))._replace(options=(("num_warps", 3),))
    with pytest.raises(MagError, match=r"kernel begin failed to compile for sm_90.*num_warps"):
        compiler.submit(broken).result()
    compiler.close()


@pytest.mark.skipif(sys.platform == "win32", reason="a killed process has no signal there")
def test_a_kernel_whose_compiler_was_killed_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first, second = islice(variants(CARDS["sm_90"]), 2)
    before = set(psutil.Process().children())
    with triton.knobs.cache.scope(), closing(Compiler("sm_90", 1, lambda _, b: b)) as compiler:
        compiler.submit(first).result()
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        with pytest.raises(MagError, match="the compiler was ended by signal 9"):
            compiler.submit(second).result()
        compiled = compiler.submit(second)
        assert compiled.result().code and compiler.submit(second) is compiled


def test_a_kernel_that_takes_other_parameters_than_it_is_passed_is_refused():
    script = (
        "import pickle, sys; from mag.kernels.backends.triton.driver import binary, compiler;"
        "variant = pickle.load(sys.stdin.buffer); binary.binary_of(variant, 'sm_90');"
        "print('torch' in sys.modules); binary.SCRATCH_POINTERS = 1;"
        "binary.binary_of(variant, 'sm_90')"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(next(variants(CARDS["sm_90"]))),
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(paths.cache_dir())},
        capture_output=True,
    )
    assert ended.stdout.split() == [b"False"]  # a compiler's process would be slow to start
    assert b"takes other parameters" in ended.stderr


def test_an_outline_of_a_step_has_all_of_its_kernels(monkeypatch):
    hopper, seen = Interpreted(CARDS["sm_90"]), []
    monkeypatch.setattr(hopper, "compile", lambda launches: seen.append([*launches]) or [])
    graph = GRAPHS["windowed"]
    executor = Executor(hopper, graph, stand_ins(graph), kv="k8v8", context=4096, slots=1)
    for shape in executor.shapes.plain:
        executor.compile(shape), executor.compile_kernels(shape)
        whole, outline = seen[-2:]
        assert {it.variant for it in outline} == {it.variant for it in whole}
        assert len(outline) < len(whole)
