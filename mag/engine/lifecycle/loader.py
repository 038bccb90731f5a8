"""Puts a model on the device, and takes it off again. This is where torch comes in."""

from __future__ import annotations

import functools
import gc
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any

from mag import paths
from mag.engine.cache.budget import DeviceBudget, MemoryBudget, size_text
from mag.engine.cache.disk_store import DiskStore
from mag.engine.cache.prefix_cache import PrefixCache
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import pages_for
from mag.engine.execution.runner import ModelRunner
from mag.engine.governor.limits import LimitTable
from mag.engine.lifecycle.loaded_model import LoadedModel
from mag.engine.options import EngineOptions
from mag.engine.placement.placer import Placer
from mag.engine.pooling.queue import PoolingQueue
from mag.engine.pooling.runner import PoolingRunner
from mag.engine.scheduling.sequence import Sequence
from mag.engine.spec import DrafterSpec, ModelSpec
from mag.engine.speculative.draft_model import DRAFT_CONTEXTS, DraftModel
from mag.engine.speculative.drafter import Drafter, GrammarDrafter
from mag.engine.speculative.learned import LearnedDrafter
from mag.engine.speculative.suffix import SuffixDrafter
from mag.engine.status.snapshot import ModelState
from mag.errors import OutOfMemoryError
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.lora import with_adapters
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.backend import Activations, Backend, Saving, Split
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.kernels.tuner.search import Tuner
from mag.system.memory import trim_heap
from mag.version import __version__

log = logging.getLogger(__name__)

Report = Callable[[ModelState, int, int], bool]  # may raise; True if it has other work to do
_LEAST_PAGES, _SNAPSHOTS = 16384, 256  # addresses for the cache; memory comes only with use
_DRAFTER_ROOM = 2 << 30  # bytes for scratch and sessions that an optional drafter must leave


@functools.cache
def _freeze_imports() -> None:
    """A full collection that had to visit all of torch's objects would stall a reply."""
    gc.freeze()


class ModelLoader:
    """Loads models onto the backend, under the budget and with the disk tier that they share."""

    def __init__(
        self, options: EngineOptions, wake: Callable[[], None], limits: LimitTable | None = None
    ) -> None:
        """Without `limits`, the one cap on memory is that of the options."""
        self._options, self._wake = options, wake
        self._activations: Activations = (
            "f16" if options.quantize == "none" else options.activations
        )
        self._placer = Placer(options, self._activations)
        self.backend: Backend = self._placer.home
        self.name = self.backend.device_name
        _freeze_imports()
        self.budget = MemoryBudget(
            self.backend, options, limits or LimitTable({"memory": options.memory})
        )
        folder = options.store or paths.cache_dir() / "prefixes"
        self.store = DiskStore(folder, options.disk) if options.disk else None

    def load(
        self,
        model: ModelSpec,
        waiting: list[Sequence],
        report: Report,
        kept: Mapping[str, int] | None = None,
    ) -> LoadedModel:
        """The usual sizes of step are built before this returns, so that no request waits.

        `kept`: the bytes of pinned models on each device, which will not make way.
        """
        options, budget, drafter = model.options, self.budget, self._drafter(model)
        graphs = _graphs(model, drafter)
        total = sum(graph.weight_bytes for graph in graphs)
        beside = sum(graph.weight_bytes for graph in graphs[1:])

        def room(backend: Backend) -> float:
            """As if alone: other models make way sooner than this one is split for their sake."""
            device = budget if backend is self.backend else budget.guest(backend)
            taken = (kept or {}).get(device.label, 0) + beside * (device is budget)
            return device.room_alone() - taken

        placed = self._placer.place(model, graphs[0], room, budget.cap_of)
        guests = [budget.guest(guest.backend) for guest in placed.split.guests]
        needed = placed.home_bytes + beside
        budget.make_room(needed)
        if budget.held + needed > budget.limit:
            raise self._too_large(model, needed)

        def book(size: int) -> None:
            """Other models run meanwhile, and would fill the room that is still needed."""
            budget.loading = size
            budget.make_room(max(0, needed + placed.scratch_bytes - size))
            if budget.held > budget.limit:
                raise self._too_large(model, max(size, needed))

        def book_guests(sizes: Iterable[int]) -> None:
            for device, size in zip(guests, sizes, strict=True):
                device.book(size)
                if device.held > device.limit:
                    raise self._too_large(model, size, device)

        def building(state: ModelState, done: int, total: int) -> bool:
            book(needed + sum(each.runtime.scratch_bytes for each in executors))
            book_guests(each.weight_bytes + each.scratch_bytes for each in executor.runtime.guests)
            return report(state, done, total)

        def progress(done: int) -> None:
            book(min(before + done, needed))
            report("loading", min(before + done, total), total)

        try:
            before = 0  # bytes of the executors that have loaded
            book_guests(each.weight_bytes + each.scratch_bytes for each in placed.split.guests)
            progress(0)
            backends = [self.backend, *(guest.backend for guest in placed.split.guests)]
            slots = min(options.sessions, *(each.most_sessions(graphs[0]) for each in backends))
            pages = max(_LEAST_PAGES, slots * pages_for(model.max_context))
            executor = self._executor(
                graphs[0], options.kv, model.max_context, slots, pages, placed.split
            )
            executors, draft_model = [executor], None
            if drafter and len(graphs) > 1:
                contexts = min(DRAFT_CONTEXTS, options.sessions)
                executors.append(
                    self._executor(drafter.graph, options.kv, drafter.context, contexts)
                )
                draft_model = DraftModel(executors[1], budget, model.vocabulary)
            tuner = Tuner(executor, afresh=options.untuned)
            futures = {f for e in executors for s in e.shapes.plain for f in e.compile_kernels(s)}
            for each, identity in zip(executors, _identities(model, drafter), strict=True):
                each.load(progress, Saving(identity, options.disk))
                before = total - beside
            self._build([(e, s) for e in executors for s in e.shapes.plain], futures, building)
            _ = model.tokenizer  # or it would be read later, from files that may have changed
        finally:
            for device in (budget, *guests):
                device.loading = 0
        facts = [model.checkpoint.identity, options.kv, self._activations, self.backend.fingerprint]
        facts += filter(None, [placed.key])
        if drafter and not draft_model:  # its keys and values are in the pages too
            facts += [drafter.name, drafter.checkpoint.identity]
        key = DiskStore.model_key(__version__, *facts)
        tiers = Tiers(executor, budget, self.store, key, self._wake)
        cache = PrefixCache(tiers, budget, executor.slots, executor.tables.map_pages)
        drafters: list[Drafter] = []
        if options.draft != "off":
            drafters += [GrammarDrafter(), SuffixDrafter()]
        if drafter:
            drafters.append(draft_model or LearnedDrafter(drafter.name, executor, cache.paging))
        runner = ModelRunner(executor, cache, budget, waiting, drafters)
        loaded = LoadedModel(placed, executor, draft_model, cache, runner, tuner, budget)
        self._trim()
        budget.make_room()
        for device, share in loaded.shares.items():
            if device.held > device.limit:
                loaded.close()
                raise self._too_large(model, share.fixed_bytes, device)
        budget.grow_expert_caches()
        return loaded

    def load_pooling(self, model: ModelSpec, queue: PoolingQueue, report: Report) -> PoolingRunner:
        """An embedding model or a reranker, whole on the first device."""
        budget, graph, total = self.budget, model.graph, model.weight_bytes
        executor = Executor(
            self.backend, graph, stand_ins(graph), kv="f16", context=model.max_context, slots=1
        )

        def booking(state: ModelState, done: int, of: int) -> bool:
            budget.loading = total + executor.runtime.scratch_bytes
            budget.make_room()
            if budget.held > budget.limit:
                raise self._too_large(model, budget.loading)
            return report(state, done, of)

        def progress(done: int) -> None:
            booking("loading", done, total)

        try:
            progress(0)
            shapes = [Shape(1, tokens) for tokens in self.backend.token_buckets]
            futures = {future for shape in shapes for future in executor.compile_kernels(shape)}
            executor.load(progress, Saving(model.checkpoint.identity, self._options.disk))
            self._build([(executor, shape) for shape in shapes], futures, booking)
            booking("compiling", 1, 1)
            _ = model.tokenizer
        finally:
            budget.loading = 0
        runner = PoolingRunner(model, executor, queue, budget)
        self._trim()
        return runner

    def give_back(self) -> None:
        """Free what is left of an unloaded model, or of a load that failed."""
        gc.collect()
        self._trim()

    def rest(self) -> None:
        """Let go of the backends' helpers. The next use starts them again."""
        self._placer.idle()

    def close(self) -> None:
        self._placer.close()

    def _trim(self) -> None:
        """Return what the backend and the C library keep for later."""
        self.rest()
        trim_heap()
        self.budget.measure(overhead=True)

    def _drafter(self, model: ModelSpec) -> DrafterSpec | None:
        drafter = model.drafter
        if drafter and drafter.optional:
            size = sum(graph.weight_bytes for graph in _graphs(model, drafter))
            if size + min(_DRAFTER_ROOM, size) > self.budget.unpinned():
                log.warning("%s loads without its drafter, for want of memory", model.id)
                return None
        return drafter

    def _executor(
        self,
        graph: Graph,
        kv: KvType,
        context: int,
        slots: int,
        pages: int | None = None,
        split: Split | None = None,
    ) -> Executor:
        return Executor(
            self.backend,
            graph,
            stand_ins(graph),
            kv=kv,
            context=context,
            slots=slots,
            pages=pages,
            snapshots=_SNAPSHOTS,
            split=split,
        )

    def _build(
        self, shapes: list[tuple[Executor, Shape]], futures: set[Future[Any]], report: Report
    ) -> None:
        total, pending = len(futures) + len(shapes), futures
        while pending:
            busy = report("compiling", len(futures) - len(pending), total)
            pending = wait(pending, timeout=0 if busy else 0.05).not_done
        for built, (executor, shape) in enumerate(shapes):
            report("compiling", len(futures) + built, total)
            executor.build(shape)

    def _too_large(
        self, model: ModelSpec, size: int, device: DeviceBudget | None = None
    ) -> OutOfMemoryError:
        figures = (device or self.budget).figures()
        return OutOfMemoryError(
            f"out of memory: {model.id} needs {size_text(size)}, but {figures}; "
            "choose a smaller model or quantisation, or allow more memory"
        )


def _graphs(model: ModelSpec, drafter: DrafterSpec | None) -> list[Graph]:
    """The model's, which holds its adapters and a learned drafter, and then a draft model's."""
    learned = drafter and drafter.graph.drafts
    own = drafter.graph if drafter and learned else model.graph
    own = with_adapters(own, [adapter.changes for adapter in model.adapters])
    return [own, drafter.graph] if drafter and not learned else [own]


def _identities(model: ModelSpec, drafter: DrafterSpec | None) -> list[str]:
    """Of the weights of each of `_graphs`."""
    own = [spec.checkpoint.identity for spec in (model, drafter) if spec]
    own[0] = " ".join([own[0], *(adapter.files.identity for adapter in model.adapters)])
    return [" ".join(own)] if drafter and drafter.graph.drafts else own
