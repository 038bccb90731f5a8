"""Makes a `ModelSpec` of a model's files. It reads no weights of the model, and needs no torch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from mag.engine.lifecycle.drafter_choice import choose
from mag.engine.options import EngineOptions
from mag.engine.spec import AdapterSpec, ModelSpec
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.adapter import open_adapter
from mag.library import LocalModel
from mag.models import trace
from mag.models.lora import fit_adapter
from mag.settings.models import ModelTable

log = logging.getLogger(__name__)


def host_id(local: LocalModel, tables: Sequence[ModelTable]) -> str:
    """A base that only adapters' tables name is served under its own id."""
    return tables[0].name if tables and not tables[0].adapter else local.id


def open_model(
    local: LocalModel, options: EngineOptions, tables: Sequence[ModelTable] = ()
) -> ModelSpec:
    """`tables` are those that share its weights, their leader first."""
    options, id = options.for_table(tables[0] if tables else None), host_id(local, tables)
    checkpoint = open_checkpoint(local.path, options.quantize)
    traced = trace(checkpoint)
    context = min(options.context or traced.context, traced.context)
    if context < (options.context or 0) and not traced.pooling:
        asked = f"--context {options.context}"
        log.warning("%s is cut to %d, the length that %s was trained for", asked, context, id)
    model = ModelSpec(
        id, local.path, context, traced.family, traced.quant, checkpoint, traced.graph
    )
    model.source, model.options, model.pooling = local.id, options, traced.pooling
    model.tables = tuple(tables)
    model.drafter = None if traced.pooling else choose(model, options)
    variants: list[ModelSpec] = []
    for table in tables:
        if table.name == id and not table.adapter:
            model.table = table
        elif table.name == id:
            raise MagError(f"[models.{id}] has an adapter, so its name must not be its base's")
        else:
            adapter = _adapter(table, model, 1 + sum(bool(each.adapter) for each in variants))
            variants.append(replace(model, id=table.name, table=table, base=model, adapter=adapter))
    model.variants = tuple(variants)
    return model


def _adapter(table: ModelTable, base: ModelSpec, number: int) -> AdapterSpec | None:
    if table.adapter is None:
        return None
    try:
        if base.pooling:
            raise MagError(f"{base.id} is no chat model, and so takes none")
        files = open_adapter(table.adapter)
        return AdapterSpec(number, files, fit_adapter(files, base.checkpoint, base.graph))
    except MagError as error:
        raise MagError(f"the adapter of [models.{table.name}]: {error}") from error
