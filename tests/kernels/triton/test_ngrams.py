"""N-grams that a kernel looks up in pinned RAM are those that the host looks up in the file."""

import logging
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from mag.engine import EngineOptions
from mag.engine.placement import placer
from mag.formats import open_checkpoint
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import matrix, reseed, wide
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import BF16, IQ4_NL, Q4, Q8, RowTable
from mag.kernels.runtime.backend import Split
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.launches.host_call import HostCall
from mag.kernels.runtime.loading import stand_ins
from mag.kernels.runtime.step import Row
from mag.models import trace
from tests.support import steps
from tests.support.backends import opened
from tests.support.engines import words
from tests.support.models import tiny_model

WHERE = ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


def pinning(backend, graph, monkeypatch):
    monkeypatch.delattr(HostCall, "answer")
    sizes, split = {"kv": "f16", "context": 64, "slots": 2}, Split(pins_tables=True)
    executor = Executor(backend, graph, stand_ins(graph), split=split, **sizes)
    executor.load()
    executor.pages.hold(range(2))
    executor.states.hold(range(2))
    for slot in range(2):
        executor.tables.open(slot, 0, steps.GREEDY)
        executor.tables.map_pages(slot, 0, [slot])
    return executor


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(("layout", "columns"), [(Q4, 160), (IQ4_NL, 32), (Q8, 128), (BF16, 32)])
def test_each_head_gets_its_row(monkeypatch, where, layout, columns):
    """The last multiplier overflows. A 0 is a separator, and the fifth row has a NaN."""
    reseed(__name__)
    hashing = (2**44 + 7, 2**43 + 3, 2**42 + 1, 2**62 + 5), (0, 37, 60), (37, 23, 41)
    op = NgramEmbedding.of(wide(4), RowTable.of(matrix(layout, 101, columns)), 248044, *hashing)
    tokens = -torch.randint(1, 248044, (5, 4)).float()
    tokens[range(4), range(4)], tokens[4, 0] = 0, torch.nan
    want = op.reference(ReferenceSession(), {op.tokens: tokens})[op.out]
    with closing(opened(where)) as backend:
        executor = pinning(backend, Graph((op,), wide(32)), monkeypatch)
        probe = executor.runtime.probe([op], Shape(2, 4), op.inputs, op.outputs)
        given = {op.tokens: torch.cat([tokens, torch.zeros(3, 4)]).view(2, 4, 4)}
        got = probe.run([Row(0, [0] * 4, False), Row(1, [0], False)], given)[op.out]
        got = got.flatten(0, 1)[:5].float().cpu()
    torch.testing.assert_close(got, want, rtol=2e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("where", WHERE)
def test_a_files_table_is_read_once_and_goes_with_the_model(tmp_path, monkeypatch, where):
    layers = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    path, text = tiny_model(tmp_path, "qwen4exp", settings=layers), words(4)
    graph = trace(open_checkpoint(path)).graph
    want = ReferenceSession().forward(graph, text)
    with closing(opened(where)) as backend:
        executor = pinning(backend, graph, monkeypatch)
        path.write_bytes(b"")
        got = torch.cat([steps.read(executor, text[:3], 3), steps.read(executor, text[3:], 1)])
        executor.close()
    assert steps.errors(got, want).max() < 5e-3 and not executor.runtime.home.pinned_tables


@pytest.mark.parametrize(
    ("free", "ram", "system", "pinned"),
    [(4, None, "", True), (3.9, None, "", False), (4, 0.9, "", False), (4, None, "WSL2", False)],
)
def test_a_table_is_pinned_only_where_ram_is_ample(
    tmp_path, monkeypatch, caplog, interpreter, free, ram, system, pinned
):
    """`free` and `ram` are in sizes of the table."""
    caplog.set_level(logging.INFO)
    graph = trace(open_checkpoint(tiny_model(tmp_path, "qwen4exp"))).graph
    (size,) = (interpreter.pinned_table_bytes(op) for op in graph.ops if op.on_host)
    options = EngineOptions("cpu", ram=ram and int(ram * size))
    monkeypatch.setattr(placer.select, "open_backend", lambda *_: interpreter)
    monkeypatch.setattr(placer, "available_memory", lambda: free * size)
    monkeypatch.setattr(placer, "memory_limit", lambda: 8 * size)
    monkeypatch.setattr("mag.kernels.backends.triton.backend.pinning_cap", lambda: system)
    model = SimpleNamespace(id="it", options=options, max_context=64)
    found = placer.Placer(options, "f16").place(model, graph, lambda _: 1 << 40, lambda _: None)
    assert (found.split.pins_tables, found.ram_bytes) == (pinned, size * pinned)
    assert ("GiB of RAM" in caplog.text) == pinned
