"""Checks that an op hands a NaN on, so that it reaches the logits, and only in its own session."""

from contextlib import closing
from dataclasses import replace

import torch

from mag.kernels.checks.cases import CASES
from mag.kernels.ir import ops
from mag.kernels.ir.control import NOT_FINITE, NOTHING
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import matrix, wide
from mag.kernels.ir.ops.indexer import Indexer
from mag.kernels.ir.weights import F32
from mag.kernels.runtime.harness import Harness
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row
from tests.support import steps

# A drafter's pick is only a guess, and copies do no arithmetic. `sparse.py` checks the indexer.
NAMES = [
    name
    for name, case in CASES.items()
    if not isinstance(case.op, ops.Argmax | ops.Embedding | ops.GatherRow | ops.Concat | Indexer)
]
ONE_OF_EACH = """linear-q4k linear-activated linear-residual linear-router norm geglu relu2 softcap
add route route-sigmoid experts-k attention-f16 attention-unturned attention-m-rope
window-wide conv scan delta-tiled sparse-k8v4 latent-f16""".split()  # noqa: SIM905
# The first token stays in the narrowest window. Past that, only the reference's 0 x NaN has it.
DECODE, PREFILL = (Shape(2, 1), [[1, 1]] * 2), (Shape(2, 32), [[2, 3], [1, 1]])
_NAN = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # all bits set: it sorts lowest


def faults(backend, name, scripts=(DECODE, PREFILL)):
    """Each input in turn gets one NaN, in the first session's first token. Routers get a row."""
    case, found = CASES[name], set()
    weights = load_weights(backend, Graph((case.op,), wide(32)))
    stateful = case.op.recurrent or case.op.find(ops.KVCache)

    class Spoilt(Harness):
        def _inputs(self, *arguments, **options):
            inputs = super()._inputs(*arguments, **options)
            if not self._script:
                inputs[value][0, columns] = _NAN
            return inputs

        def _distance(self, held, results):
            for number, output in enumerate(case.op.outputs):
                for session, result in enumerate(results):
                    want = self._as_held(output, result)
                    got = held[output][session, : len(want)].float().cpu()
                    if fault := _fault(got, want.cpu(), output, own=session == 0):
                        found.add(f"{shape}, input {place}, output {number}: {fault}")
            return 0.0

    places = [slice(0, 1), slice(None)] if isinstance(case.op, ops.TopKRouter) else [slice(0, 1)]
    for shape, counts in scripts:
        with closing(Spoilt(backend, [case.op], weights, shape, kv=case.kv, context=64)) as harness:
            for place, value in enumerate(harness._given):  # noqa: B007
                for columns in places if value.kind != "index" else ():  # noqa: B007
                    harness.expect(counts if stateful else counts[:1])
                    harness.error(backend.candidates(case.op, shape, case.kv)[0])
    return sorted(found)


def check_sessions(backend, name, spoilt=299):
    """One token's embedding has a NaN. Its session's pages, state and row then serve another."""
    graph = steps.GRAPHS[name]
    table = matrix(F32, *graph.ops[0].table.shape, gain=8)

    def read(start, stop, device):
        quantized = table.read(start, stop, device)
        codes = quantized.codes.clone()
        codes[torch.arange(start, stop) == spoilt, 3] = torch.nan
        return replace(quantized, codes=codes)

    embed = replace(graph.ops[0], table=replace(table, read=read))
    graph = replace(graph, ops=(embed, *graph.ops[1:]))
    executor = steps.executor_on(backend, "k8v4", graph=graph)
    text = [token % spoilt for token in steps.TEXT[:30]]

    def reply(first):
        """Each step's tokens and logits, for a prompt in slot 0 beside a sound one."""
        for slot in range(2):
            executor.tables.open(slot, 0, steps.GREEDY)
        for rows in ([Row(0, first), Row(1, text[:9])], *[[Row(0, [5]), Row(1, [6])]] * 2):
            yield steps.step(executor, *rows), executor.logits().cpu().clone()

    before = list(reply(text[:7]))
    during = list(reply([*text[:2], spoilt, *text[2:]]))
    assert [tokens[0] for tokens, _ in during] == [NOT_FINITE, NOTHING, NOTHING]
    assert [tokens[1] for tokens, _ in during] == [tokens[1] for tokens, _ in before]
    for (tokens, logits), (wanted, right) in zip(reply(text[:7]), before, strict=True):
        assert tokens == wanted and min(tokens) >= 0 and steps.errors(logits, right).max() < 1e-3


def _fault(got, want, output, *, own):
    if output.kind == "index":
        distinct = all(len(set(row)) == len(row) for row in got.tolist())
        return None if distinct and got.min() >= 0 else "experts repeat, or are negative"
    sound, should_be = got.isfinite().all(-1), want.isfinite().all(-1)
    if not own:
        return None if sound.all() else "it reached another session"
    return "it became a number" if (sound & ~should_be).any() else None
