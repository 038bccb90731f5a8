"""Checks that a backend's sampler picks the very token that the reference does."""

from dataclasses import replace

import numpy as np
import torch

from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import NOT_FINITE, NOTHING, Sampling, SessionField
from mag.kernels.ir.graph import Graph
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row

VOCABULARY = 3001
SETTINGS = {
    "greedy": Sampling(temperature=0),
    "plain": Sampling(),
    "top-k": Sampling(temperature=3, top_k=7),
    "top-k-1": Sampling(top_k=1),
    "top-p": Sampling(temperature=1.5, top_p=0.6),
    "top-p-0": Sampling(top_p=0),
    "min-p": Sampling(temperature=2, min_p=0.2),
    "cold": Sampling(temperature=0.01, top_k=50, top_p=0.9),
    "all": Sampling(1.7, 40, 0.9, 0.02, 1.3, 0.5, 0.25, {3: 6.0, 3000: 7.0, 9: -100.0}),
    "greedy-penalties": Sampling(0, repetition_penalty=2.0, frequency_penalty=0.7),
}


def sampler(backend):
    """An executor with no ops: the test writes the logits."""
    graph = Graph((), ops.Value(VOCABULARY, "float", True))
    return Executor(backend, graph, {}, kv="f16", context=64, slots=3)


def bits(allowed):
    padded = np.pad(allowed.numpy(), (0, -VOCABULARY % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)


def check_samples(backend, name, turns=20):
    executor, random = sampler(backend), torch.Generator().manual_seed(2)
    settings = [replace(SETTINGS[name], seed=seed) for seed in (0, 12345, 2**63 + 2**40 + 5)]
    prompt, slots = list(range(0, VOCABULARY, 3)), (2, 0, 1)
    seen = torch.zeros(3, VOCABULARY, dtype=torch.int32)
    seen[:, prompt] = 1
    for row, slot in enumerate(slots):
        executor.tables.open(slot, 10 * row, settings[row], prompt=prompt)
    favourites = 3 * torch.randn(3, VOCABULARY, generator=random)  # so that tokens repeat
    for turn in range(1, turns + 1):
        logits = favourites + torch.randn(3, VOCABULARY, generator=random)
        logits[1] = logits[1].round()  # ties
        allowed = {2: torch.rand(VOCABULARY, generator=random) < 0.1} if turn % 2 else {}
        executor.forward([Row(slot, [0]) for slot in slots])
        executor.logits()[:, 0].copy_(logits)
        sampled = executor.sample({row: bits(mask) for row, mask in allowed.items()}).result()
        assert sampled == [
            reference.sample(logits[row], it, 10 * row + turn, seen[row], allowed.get(row))
            for row, it in enumerate(settings)
        ]
        seen[range(3), sampled] += 2


def check_verified_samples(backend, name, turns=8):
    """Each turn has a wrong draft one place later, but for the row that ends at a stop token."""
    executor, random = sampler(backend), torch.Generator().manual_seed(3)
    shape, sampling = executor.shapes.verifying(2, 8), replace(SETTINGS[name], seed=9)
    favourites = 4 * torch.randn(VOCABULARY, generator=random)
    for turn in range(turns):
        logits = favourites + torch.randn(2, 8, VOCABULARY, generator=random)
        allowed = torch.rand(8, VOCABULARY, generator=random) < 0.5
        wanted = [[], []]
        for row, tokens in enumerate(wanted):
            seen = torch.zeros(VOCABULARY, dtype=torch.int32)
            for i in range(8):
                mask = allowed[i] if row else None
                tokens.append(reference.sample(logits[row, i], sampling, 11 + i, seen, mask))
                seen[tokens[-1]] += 2
        executor.tables.open(2, 10, sampling, stops=[wanted[0][3]])
        executor.tables.open(0, 10, sampling)
        guesses = [(token + (i == turn)) % VOCABULARY for i, token in enumerate(wanted[1][:7])]
        executor.run([Row(2, [0, *wanted[0][:6]]), Row(0, [0, *guesses])], shape)
        executor.logits()[:, :8].copy_(logits)
        sampled = executor.sample({1: np.stack([bits(mask) for mask in allowed])}).result()
        counts = wanted[0].index(wanted[0][3]) + 1, turn + 1
        for row, (slot, count) in enumerate(zip((2, 0), counts, strict=True)):
            kept, session = wanted[row][:count], executor.tables.sessions[slot].tolist()
            own = sampled[row * shape.tokens : (row + 1) * shape.tokens]
            assert own == kept + [NOTHING] * (shape.tokens - count)
            assert session[: SessionField.LIMIT] == [10 + count, kept[-1], 1 - row]
            assert executor.tables.batch[row, 1] == count
            assert executor.tables.seen[slot].sum() == 2 * count * sampling.adjusts


def check_broken_logits(backend, fill):
    """One bad logit, which a mask bars in the second turn, ends its own session and no other."""
    executor, random = sampler(backend), torch.Generator().manual_seed(4)
    tables, rows = executor.tables, [Row(slot, [0]) for slot in range(3)]
    for name, token, masked in (("greedy", 0, False), ("plain", 1500, True), ("all", 3000, False)):
        logits = torch.randn(3, VOCABULARY, generator=random)
        logits[1, token] = fill
        for slot in range(3):
            tables.open(slot, 5, SETTINGS[name])
        executor.forward(rows)
        executor.logits()[:, 0].copy_(logits)
        masks = {1: bits(torch.arange(VOCABULARY) != token)} if masked else {}
        first, last = (reference.sample(logits[row], SETTINGS[name], 6) for row in (0, 2))
        assert executor.sample(masks).result() == [first, NOT_FINITE, last]
        assert tables.sessions[:3, SessionField.HALTED].tolist() == [0, 1, 0]
        assert tables.sessions[1, SessionField.TOKEN].item() in range(VOCABULARY)
    assert tables.seen[:3].sum(1).tolist() == [2, 0, 2]
    executor.forward(rows)  # as if queued before the host knew
    executor.logits().fill_(0)
    assert [token == NOTHING for token in executor.sample().result()] == [False, True, False]
    _check_broken_verify_step(executor, fill)


def _check_broken_verify_step(executor, fill):
    """Bad logits count only at a place that plain steps would have reached."""
    shape, sampling = executor.shapes.verifying(2, 4), SETTINGS["greedy-penalties"]
    logits = torch.zeros(2, 4, VOCABULARY)
    logits[:, range(4), [11, 12, 13, 14]] = 9.0
    logits[:, 2, 77] = fill
    for slot in range(2):
        executor.tables.open(slot, 5, sampling)
    executor.run([Row(0, [0, 11, 12, 13]), Row(1, [0, 11, 99, 13])], shape)
    executor.logits()[:, :4].copy_(logits)
    sampled = executor.sample().result()
    assert sampled[:4] == [11, 12, NOT_FINITE, NOTHING]
    assert sampled[shape.tokens :][:4] == [11, 12, NOTHING, NOTHING]
    assert executor.tables.sessions[:2, SessionField.HALTED].tolist() == [1, 0]
    assert executor.tables.sessions[0, SessionField.TOKEN].item() in range(VOCABULARY)
    assert executor.tables.seen[:2].sum(1).tolist() == [4, 4]
