"""A model's logits from the real executor, and ways to compare them."""

import itertools
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from mag.formats import open_checkpoint
from mag.formats.adapter import open_adapter
from mag.kernels.backends.select import open_backend
from mag.kernels.ir.control import NOTHING, PAGE_TOKENS, Sampling
from mag.kernels.ir.lora import with_adapters
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row
from mag.kernels.tuner.search import Tuner
from mag.models import trace
from mag.models.lora import fit_adapter

TORCH_DEVICES = ("cpu", pytest.param("cuda", marks=pytest.mark.gpu))
DEVICES = (*TORCH_DEVICES, pytest.param("vulkan", marks=pytest.mark.vulkan(whole=True)))
CLEAR_LEAD = 1.0  # of the best logit over the second
PROSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())


def prose_tokens(path, count):
    tokens = open_checkpoint(path).tokenizer.encode(PROSE, special=False)
    assert len(tokens) >= count
    return tokens[:count]


def reference_logits(path, tokens, quantize="none"):
    return ReferenceSession().forward(trace(open_checkpoint(path, quantize)).graph, tokens)


def token_kl(expected, actual):
    """In nats for each token, from logits [tokens, vocabulary]."""
    assert expected.shape == actual.shape
    parts = []
    rows = max(1, 100_000 // expected.shape[-1])  # so that they stay in the CPU's cache
    for p, q in zip(expected.split(rows), actual.split(rows), strict=True):
        p, q = p.double().log_softmax(-1), q.double().log_softmax(-1)
        parts.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(parts)


def mean_kl(expected, actual):
    return float(token_kl(expected, actual).mean())


def choices(expected, actual, lead=CLEAR_LEAD):
    """For each token, whether both choose alike, and whether the expected choice leads clearly."""
    best = expected.topk(2)
    return actual.argmax(-1) == best.indices[:, 0], best.values[:, 0] - best.values[:, 1] > lead


class Loaded:
    adapters = ()  # the number of each prompt's

    def __init__(self, backend, graph):
        self.backend, self.graph, self.weights = backend, graph, load_weights(backend, graph)

    def logits(self, tokens, *, kv="f16", chunk=128, tuned=False):
        return self.batch_logits([tokens], kv=kv, chunks=[chunk], tuned=tuned)[0]

    def batch_logits(self, prompts, *, chunks, kv="f16", tuned=False):
        """Each step gives each unfinished prompt its own number of tokens. Pages interleave."""
        with self._opened(prompts, kv, tuned) as executor:
            return self._run(executor, prompts, chunks)

    def verified_logits(self, prompts, size, kv="f16"):
        """From verifying steps of `size` tokens, for all but each prompt's last token.

        Masks force the prompts to be sampled. Each draft goes wrong one place later than the last.
        """
        parts, rights = [[] for _ in prompts], itertools.cycle(range(size))
        with self._opened(prompts, kv) as executor:
            shape, words = (
                executor.shapes.verifying(len(prompts), size),
                executor.tables.masks.shape[1],
            )
            while slots := [i for i, p in enumerate(prompts) if len(parts[i]) < len(p) - 1]:
                rows, masks, counts = [], {}, []
                for row, slot in enumerate(slots):
                    *fed, last = prompts[slot][len(parts[slot]) :][: size + 1]
                    sampled, right = np.array([*fed[1:], last]), next(rights)
                    masks[row] = np.zeros((len(fed), words), np.int32)
                    masks[row][range(len(fed)), sampled // 32] = 1 << sampled % 32
                    rows.append(Row(slot, [t ^ (i == right + 1) for i, t in enumerate(fed)]))
                    counts.append(min(right + 1, len(fed)))
                executor.run(rows, shape)
                for slot, logits, count in zip(slots, executor.logits(), counts, strict=True):
                    parts[slot] += logits[:count].to("cpu", copy=True)
                kept = np.reshape(executor.sample(masks).result(), (len(rows), -1)) != NOTHING
                assert kept.sum(1).tolist() == counts
        return [torch.stack(part) for part in parts]

    @contextmanager
    def _opened(self, prompts, kv, tuned=False):
        context, slots = max(map(len, prompts)), len(prompts)
        executor = Executor(
            self.backend, self.graph, self.weights, kv=kv, context=context, slots=slots
        )
        try:
            if tuned:
                tuner = Tuner(executor)
                while tuner.step():
                    pass
                assert executor.runtime.configs
            executor.states.hold(range(slots))
            for slot, prompt in enumerate(prompts):
                pages = [n * slots + slot for n in range(-(-len(prompt) // PAGE_TOKENS))]
                executor.pages.hold(pages)
                adapter = self.adapters[slot] if self.adapters else 0
                executor.tables.open(slot, 0, Sampling(), adapter=adapter)
                executor.tables.map_pages(slot, 0, pages)
            yield executor
        finally:
            executor.close()

    def _run(self, executor, prompts, chunks):
        parts = [[] for _ in prompts]
        while rows := [
            Row(slot, tokens, sample=False)
            for slot, (prompt, chunk) in enumerate(zip(prompts, chunks, strict=True))
            if (tokens := prompt[len(parts[slot]) * chunk :][:chunk])
        ]:
            executor.forward(rows, every_token=True)
            for row, logits in zip(rows, executor.logits(), strict=True):
                parts[row.slot].append(logits[: len(row.tokens)].to("cpu", copy=True))
            executor.sample().result()
        return [torch.cat(part) for part in parts]


@contextmanager
def loaded(path, device="cpu", quantize="none", activations="f16", adapters=()):
    backend, checkpoint = open_backend(device, activations), open_checkpoint(path, quantize)
    try:
        graph = trace(checkpoint).graph
        fitted = [fit_adapter(open_adapter(each), checkpoint, graph) for each in adapters]
        yield Loaded(backend, with_adapters(graph, fitted))
    finally:
        backend.close()
