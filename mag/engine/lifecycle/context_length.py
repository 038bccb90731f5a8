"""The context that one session can reach in the memory that mag has.

Agents decide when to compact from it, so it errs low and moves as seldom as it can.
"""

from __future__ import annotations

import contextlib
import functools
import logging

from mag.engine.options import EngineOptions
from mag.engine.spec import ModelSpec
from mag.errors import MagError
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.planning.placement import PLANNED_TOKENS

log = logging.getLogger(__name__)

_MARGIN = 0.02  # of what fits, for scratch and code that come later
_SLACK = 0.9  # a context this close to what fits is not raised
_LEAST = 2  # tokens: one of a prompt, and one of its reply


def settle_reach(model: ModelSpec, fitting: int, cause: str) -> bool:
    """Give a loaded model the context for so many `fitting` tokens. True if it has changed."""
    whole = fitting >= model.max_context
    if not whole and model.reach and _SLACK * fitting <= model.reach <= fitting:
        return False
    pages = round(fitting * (1 - _MARGIN) / PAGE_TOKENS)
    reach = model.max_context if whole else max(_LEAST, min(fitting, pages * PAGE_TOKENS))
    before, model.reach = model.context, reach
    if reach < before:
        log.warning(
            "the context of %s is %d tokens, not %d: %s",
            *(model.id, reach, model.max_context, cause),
        )
    return reach != before


def estimated_reach(model: ModelSpec, options: EngineOptions) -> int:
    """Before a load, by the arithmetic of `mag models`."""
    with contextlib.suppress(MagError):  # the load will meet it too, and report it
        return min(model.max_context, _estimate(model, options) or model.max_context)
    return model.max_context


@functools.lru_cache(maxsize=4)  # describing the devices takes a tenth of a second
def _estimate(model: ModelSpec, options: EngineOptions) -> int | None:
    """`None` for a model that fits nowhere, whose load will fail with the figures."""
    from mag.library import device  # slow to import
    from mag.library.summary import ModelSummary
    from mag.models import trace

    home = device.find_device(options.device, options.memory)
    summary = ModelSummary.of(trace(model.checkpoint), 1, model.options.kv)
    cost = summary.cost_on(home)
    if longest := cost.longest_context(home, summary.context):
        return longest
    around = device.find_surroundings(options.device, options.memory, options.ram)
    plans = (PLANNED_TOKENS >> n for n in range(5))
    return next((plan for plan in plans if around.lay_out(cost, home, plan)), None)
