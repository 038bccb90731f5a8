"""Checks of the indexer and of sparse attention that hold on every backend."""

from contextlib import closing
from itertools import product

import torch

from mag.kernels.checks.cases import CASES
from mag.kernels.ir import ops
from mag.kernels.ir.control import NOT_FINITE, NOTHING, Sampling
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.ir.ops.indexer import Indexer
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.harness import Harness
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row


def _error(backend, case, shape, counts, change):
    """`change(step, inputs)` edits each step's inputs. What is NaN must be so on both sides."""

    class Changed(Harness):
        def _inputs(self, *arguments, **options):
            inputs = super()._inputs(*arguments, **options)
            change(len(self._script), inputs)
            return inputs

        def _distance(self, held, results):
            for session, result in enumerate(results):
                if result:
                    want = result[case.op.out]
                    got = held[case.op.out][session, : len(want)].cpu()
                    outputs.append((got.float().clone(), want.float().cpu()))
            return 0.0

    outputs, weights = [], load_weights(backend, Graph((case.op,), wide(32)))
    context = max(map(sum, zip(*counts, strict=True))) + shape.tokens
    with closing(Changed(backend, [case.op], weights, shape, kv=case.kv, context=context)) as it:
        it.expect(counts)
        it.error(backend.candidates(case.op, shape, case.kv)[0])
    return outputs


def check_choices(backend, spoilt=False, further=0):
    """Small whole numbers, so that many blocks tie. A NaN in a key spoils all later choices.

    The second session gets so many `further` steps of 128 tokens.
    """
    op = Indexer.of(ops.Value(2 * 32), ops.KVCache(1, 32, pooled=2), 37, None)

    def change(step, inputs):
        for value, numbers in inputs.items():
            inputs[value] = (numbers * 0.4).round()
            if spoilt and step == 1 and value is not op.q:
                inputs[value][1, 5] = torch.nan

    counts = [[128, 50], [100, 0], *[[0, 128]] * further, [61, 70]]
    outputs = _error(backend, ops.Case(op), Shape(2, 128), counts, change)
    assert all(got.equal(want) for got, want in outputs)
    assert [bool((got[-1] == NOT_FINITE).all()) for got, _ in outputs[-2:]] == [spoilt, False]


def check_short_choices(backend, further=0):
    """Steps that decode and that verify choose among many blocks, which tie or are all apart."""
    op = Indexer.of(ops.Value(2 * 32), ops.KVCache(1, 32, pooled=2), 37, None)
    depths, random = [60, 64 * (5 + further) + 7], torch.Generator().manual_seed(0)
    executor = Executor(backend, Graph((op,), wide(32)), {}, kv="f16", context=1 << 16, slots=2)
    pages = [range(2), range(2, 4 + depths[1] // 64)]
    executor.pages.hold(range(pages[1].stop))
    with closing(executor):
        for shape, spread in (Shape(2, 1), 0.4), (Shape(2, 4, True, True), 30), (Shape(2, 1), None):
            held = executor.pages.view(0, pages[1].stop).view(torch.float16).view(-1, 32)
            keys = (torch.randn(len(held), 32, generator=random) * (spread or 1)).round()
            keys[100] = keys[100] if spread else torch.nan
            held.copy_(keys)
            q = torch.randn(2, shape.tokens, 64, generator=random).round()
            for slot, depth in enumerate(depths):
                executor.tables.open(slot, depth, Sampling())
                executor.tables.map_pages(slot, 0, pages[slot])
            probe = executor.runtime.probe([op], shape, op.inputs, op.outputs)
            rows = [Row(slot, [0] * shape.tokens, False) for slot in range(2)]
            got = probe.run(rows, {op.q: q})[op.out].cpu()
            for slot, token in product(range(2), range(shape.tokens)):
                own = keys[32 * pages[slot].start :][: (depths[slot] + token + 1) // 2]
                scores = (q[slot, token].view(2, 32) @ own.T).clamp_min(0).sum(0)
                best = sorted(scores.sort(descending=True, stable=True).indices[:37].tolist())
                best = [NOT_FINITE] * 37 if scores.isnan().any() else best
                assert got[slot, token].tolist() == best + [NOTHING] * (37 - len(best))


def check_reading_only_the_chosen(backend):
    """Every other block's keys and values are NaN, and one row's choice has failed."""
    case = CASES["sparse-f16"]
    op, chosen = case.op, torch.tensor([0, 2, 5])

    def change(step, inputs):
        if step < 3:
            blocks = (16 * step + torch.arange(16)) // op.block
            for value in (op.k, op.v):
                inputs[value][~torch.isin(blocks, chosen)] = torch.nan
        inputs[op.chosen][:] = chosen
        inputs[op.chosen][-1] = NOT_FINITE

    got, _ = _error(backend, case, Shape(1, 16), [[16]] * 3 + [[3]], change)[-1]
    assert got[:2].isfinite().all() and got[2].isnan().all()
