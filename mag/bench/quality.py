"""The `quality` workload: KL divergence and top-1 agreement against 16-bit weights and KV.

Both models are fed the same text. The scored tokens go through decode steps, one at a time, so
the figures are those of the kernels that write replies. Importing this module imports torch.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from mag import library
from mag.bench import samples, text
from mag.bench.client import check_room
from mag.bench.results import Row
from mag.bench.targets import Local, Target
from mag.bench.watch import Watch
from mag.bench.workloads import Parameters
from mag.engine import Engine, EngineOptions, ModelSpec
from mag.engine.cache.units import pages_for
from mag.engine.lifecycle.loader import ModelLoader
from mag.engine.status.snapshot import ModelState
from mag.errors import MagError
from mag.formats.tokenizer import Tokenizer
from mag.kernels.ir.control import Sampling
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row as StepRow

_UNQUANTISED = ("F16", "BF16", "F32")


def measure(target: Target, parameters: Parameters, watch: Watch) -> None:
    assert isinstance(target, Local)
    model, depths, count = target.served, parameters.depth, parameters.tokens
    target.without_adapter("quality")
    options = replace(target.options, sessions=1, disk=0)
    exact = replace(options, quantize="none", activations="f16", kv="f16")
    check_room(target, depths, count)
    baseline = _open_baseline(model, parameters.baseline, exact, watch)
    if max(depths) + count > baseline.context:
        raise MagError(f"the context of the baseline, {baseline.id}, is only {baseline.context}")
    texts: list[tuple[str, int, list[int]]] = []
    for kind in parameters.text:
        tokens = tokens_of(model.tokenizer, kind, max(depths) + count)
        alike = tokens_of(baseline.tokenizer, kind, len(tokens)) == tokens
        if baseline.vocabulary != model.vocabulary or not alike:
            raise MagError(
                f"{baseline.id} cannot be the baseline of {model.id}: their tokens differ"
            )
        bos = int(tokens[0] == model.tokenizer.bos_id)  # every depth has the same ending
        texts += [(kind, depth, tokens[:bos] + tokens[bos - depth - count :]) for depth in depths]
    watch.note(_explain(baseline))

    expected: list[list[torch.Tensor]] = []

    def score_baseline(executor: Executor) -> None:
        for _, depth, sample in texts:
            watch.stage(f"scoring the baseline at depth {depth}")
            expected.append(list(_predict(executor, sample, depth, watch)))

    def score(executor: Executor) -> None:
        for (kind, depth, sample), wanted in zip(texts, expected, strict=True):
            watch.stage(f"scoring {executor.kv} at depth {depth}")
            figures = compare(wanted, _predict(executor, sample, depth, watch), sample[depth:])
            row: Row = {"weights": model.quant, "kv": executor.kv, "text": kind, "depth": depth}
            watch.add({**row, **figures})

    with target.set_aside(watch):
        _with_model(baseline, exact, watch, score_baseline)
        for kv in parameters.kv:
            _with_model(model, replace(options, kv=kv), watch, score)


def compare(
    expected: Iterable[torch.Tensor], actual: Iterable[torch.Tensor], tokens: Sequence[int]
) -> Row:
    """From the logits [vocabulary] that predict each of `tokens`."""
    divergences, agreed, surprise = [], 0, 0.0
    for wanted, got, token in zip(expected, actual, tokens, strict=True):
        p, q = wanted.double().log_softmax(-1), got.double().log_softmax(-1)
        divergences.append(float((p.exp() * (p - q)).sum()))
        agreed += int(p.argmax() == q.argmax())
        surprise += float(p[token] - q[token])
    kl = torch.tensor(divergences, dtype=torch.float64)
    if not kl.isfinite().all():
        raise MagError("the logits of the model or of its baseline are not finite")
    return {
        "kl": float(kl.mean()),
        "kl_p99": float(kl.quantile(0.99)),
        "top1": agreed / len(tokens),
        "perplexity_ratio": float(torch.tensor(surprise / len(tokens), dtype=torch.float64).exp()),
    }


def _open_baseline(
    model: ModelSpec, name: str | None, options: EngineOptions, watch: Watch
) -> ModelSpec:
    local = library.LocalModel(model.id, model.path)
    if name:
        local = library.resolve(name, progress=lambda *_: watch.stage(f"downloading {name}"))
    with Engine(options) as engine:  # it only reads headers
        return engine.add_model(local)


def _explain(baseline: ModelSpec) -> str:
    said = f"The baseline is {baseline.id} with {baseline.quant} weights"
    if baseline.quant.upper() in _UNQUANTISED:
        return f"{said}, 16-bit activations and f16 KV."
    return (
        f"{said}, which are already quantised, so the figures show only what KV and activations "
        "lose. To include the weights' loss, name the 16-bit model with --baseline."
    )


def tokens_of(tokenizer: Tokenizer, kind: str, count: int) -> list[int]:
    """Running text, with the same ending at any length. Other prose comes before a short one."""
    tokens: list[int] = []
    ending, earlier = samples.paragraphs_of(kind), text.paragraphs()[samples.PROSE_ENDING :]
    for paragraph in itertools.chain(reversed(ending), itertools.cycle(reversed(earlier))):
        if len(tokens) >= count:
            break
        tokens[:0] = tokenizer.encode(f"{paragraph}\n\n", special=False)
    tokens = tokens[-count:]
    if tokenizer.add_bos and tokenizer.bos_id is not None:
        tokens[0] = tokenizer.bos_id
    return tokens


def _with_model(
    model: ModelSpec, options: EngineOptions, watch: Watch, work: Callable[[Executor], None]
) -> None:
    """Loads it as the engine does, with the same tuned kernels, and gives its memory back after."""

    def report(state: ModelState, done: int, total: int) -> bool:
        watch.stage(f"{state} {model.id} at {model.quant}")
        return False

    with contextlib.closing(ModelLoader(options, lambda: None)) as loader:
        loaded = loader.load(replace(model, options=options), [], report)
        try:
            work(loaded.executor)
        finally:
            loaded.close()
            del loaded
            loader.give_back()


def _predict(
    executor: Executor, tokens: Sequence[int], depth: int, watch: Watch
) -> Iterator[torch.Tensor]:
    """The logits [vocabulary] that predict each token from `depth` on."""
    pages, chunk = range(pages_for(len(tokens))), executor.shapes.token_buckets[-1]
    executor.states.hold([0])
    executor.pages.hold(pages)
    executor.tables.open(0, 0, Sampling())
    executor.tables.map_pages(0, 0, pages)
    cuts = [*range(0, depth - 1, chunk), *range(depth - 1, len(tokens))]
    for start, end in itertools.pairwise(cuts):
        watch.check()
        executor.forward([StepRow(0, tokens[start:end], sample=False)])
        if end >= depth:
            yield executor.logits()[0, -1].to("cpu", copy=True)
        executor.sample().result()  # commits the step
