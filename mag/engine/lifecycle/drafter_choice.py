"""Finds the weights that `--draft` means for a model. It reads headers only, and needs no torch."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from mag import library
from mag.engine.options import EngineOptions
from mag.engine.spec import DrafterSpec, ModelSpec
from mag.errors import MagError
from mag.formats import Checkpoint, open_checkpoint
from mag.library import catalog
from mag.models import drafters, trace

log = logging.getLogger(__name__)

_PROBE = "def parse(path: str) -> list[int]:\n\treturn [12345, 'naïve 你好']  # The end.\n"


class DrafterError(MagError):
    """The model is sound, but cannot have the drafter that was asked for."""


def named(options: EngineOptions) -> str | None:
    """The drafter's name, where `--draft` gives one that may need a download."""
    return None if options.draft in ("auto", "off", "suffix", "mtp") else options.draft


def choose(model: ModelSpec, options: EngineOptions) -> DrafterSpec | None:
    if options.draft == "auto":
        drafter = _best_here(model, options)
        return drafter and replace(drafter, optional=True)
    try:
        if name := named(options):
            return _at(library.resolve(name).path, model, options)
        return _own_head(model) if options.draft == "mtp" else None
    except MagError as error:
        raise DrafterError(str(error)) from error


def _best_here(model: ModelSpec, options: EngineOptions) -> DrafterSpec | None:
    entry = catalog.of_repository(model.source)
    listed = entry.drafter if entry else None
    try:
        if listed and (path := library.resolve_drafter(listed, download=False)):
            return _at(path, model, options)
    except MagError as error:
        log.warning("%s goes without the catalog's drafter: %s", model.id, error)
    try:
        if drafters.holds_mtp(model.checkpoint):
            return _own_head(model)
    except MagError as error:
        log.warning("%s goes without its MTP head: %s", model.id, error)
    return None


def _own_head(model: ModelSpec) -> DrafterSpec:
    if not drafters.holds_mtp(model.checkpoint):
        raise MagError(
            f"{model.id} has no MTP head: use a file that keeps it, name a drafter, "
            "or leave out --draft"
        )
    return _learned(model, "mtp", model.checkpoint)


def _at(path: Path, model: ModelSpec, options: EngineOptions) -> DrafterSpec:
    checkpoint = open_checkpoint(path, options.quantize)
    kind = drafters.kind_of(checkpoint)
    return _learned(model, kind, checkpoint) if kind else _smaller(model, checkpoint)


def _learned(model: ModelSpec, kind: drafters.Kind, checkpoint: Checkpoint) -> DrafterSpec:
    graph = drafters.attach(drafters.TargetModel(model.id, model.graph), kind, checkpoint)
    return DrafterSpec(kind, graph, checkpoint, model.max_context)


def _smaller(model: ModelSpec, checkpoint: Checkpoint) -> DrafterSpec:
    traced = trace(checkpoint)
    if traced.pooling:
        raise MagError(f"{checkpoint.path} is made to {traced.pooling.task}, and cannot draft")
    ours, theirs = (
        t.encode(_PROBE, special=False) for t in (model.tokenizer, checkpoint.tokenizer)
    )
    if ours != theirs:
        raise MagError(
            f"{checkpoint.path} cannot draft for {model.id}, since their vocabularies differ: "
            "name a smaller model of the same family, or use --draft suffix"
        )
    return DrafterSpec("model", traced.graph, checkpoint, min(traced.context, model.max_context))
