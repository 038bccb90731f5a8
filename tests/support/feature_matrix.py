"""The features that are tried in pairs, the pairs that mag refuses, and the rows that are run."""

from dataclasses import dataclass

import pytest

from mag.kernels.planning.cost import Place
from tests.support.configs import routes
from tests.support.covering import covering, every_pair
from tests.support.models import FAMILIES


@dataclass(frozen=True)
class Backend:
    device: str
    module: str = "torch"  # without which its rows are skipped
    marks: tuple = ()
    splits: bool = True  # it takes part in a layout, beside the CPU
    replicates: bool = True
    outliers: int = 0  # tokens of a reply that may be off by more than rounding


# In float16 a key may get the next 8-bit code, and so turn a tie between experts. With no other
# feature, that moved one of MiniMax's 250 tokens by 1.2 on Vulkan, and 99% by 0.03 at most.
_FLOAT16 = 2
BACKENDS = {
    "cpu": Backend("cpu"),
    "mlx": Backend("mlx", "mlx.core", splits=False, replicates=False),
    "cuda": Backend("cuda", "triton", marks=(pytest.mark.gpu,), outliers=_FLOAT16),
    "vulkan": Backend("vulkan", marks=(pytest.mark.vulkan(whole=True),), outliers=_FLOAT16),
}
LAYOUTS = {  # the layers' places in turn; device 1 is the CPU
    "whole": None,
    "layers": [Place(0, 0), Place(1, 1)],
    "cpu_experts": [Place(0, 1)],
    "offloaded": [Place(0, 0, offloaded=True)],  # from RAM on a GPU, and from disk on the CPU
}
SEEING = "qwen35", "qwen35moe", "qwen4exp", "gemma4", "gemma4moe", "gemma4unified", "smolvlm"
WITH_MTP = "qwen35", "qwen35moe", "qwen3next", "qwen4exp"
WITH_MTP += "glm4moe", "glm4moelite", "nemotron_h_moe"
BLOCK_DRAFTERS = "dflash", "dflash2", "dspark"
AXES = {  # the first value of each is the plain path's
    "backend": (*BACKENDS,),
    "family": (*FAMILIES, "gemma4unified", "smolvlm"),
    "draft": ("off", "suffix", "model", "mtp", "assistant", *BLOCK_DRAFTERS),
    "layout": (*LAYOUTS,),
    "numbers": ("f16", "quantised"),  # the second is the default, for weights and KV alike
    "input": ("text", "images"),
    "adapters": ("base", "lora"),
    "models": ("one", "several"),
    "keys": ("open", "keys"),
    "replicas": ("single", "replicas"),
    "turns": ("resident", "reloaded"),  # between a conversation's two
}
PLAIN = {axis: values[0] for axis, values in AXES.items()}


def refusal(given):
    """A part of mag's reason, if it refuses these values together."""
    row = dict.fromkeys(AXES) | given
    backend, family = BACKENDS.get(row["backend"]), row["family"]
    split, replicas = row["layout"] not in (None, "whole"), row["replicas"] == "replicas"
    if backend and split and not backend.splits:
        return "--device"
    if replicas and (split or (backend and not backend.replicates)):
        return "--replicas 2 needs --device auto or cpu"
    if family and row["input"] == "images" and family not in SEEING:
        return "this model reads only text"
    if family and row["draft"] == "mtp" and family not in WITH_MTP:
        return "has no MTP head"
    if family and row["draft"] == "assistant" and not family.startswith("gemma4"):
        return "cannot draft for"
    return None


def _exists(given):
    """A dense model has no experts to move."""
    if "family" not in given:
        return True
    moved = given.get("layout") in ("cpu_experts", "offloaded")
    return routes(given["family"]) or not moved


PAIRS = {pair for pair in every_pair(AXES) if _exists(dict(pair))}
SERVED = {pair for pair in PAIRS if not refusal(dict(pair))}


def wanted_pairs(backend):
    """Beside the CPU, a family meets only the backend.

    DFlash2 and DSpark need not meet each family, since they read it through DFlash's code.
    """
    fits = {value for pair in SERVED for value in pair if ("backend", backend) in pair}

    def wanted(given):
        if "family" not in given or "backend" in given:
            return True
        return backend == PLAIN["backend"] and given.get("draft") not in BLOCK_DRAFTERS[1:]

    return {pair for pair in SERVED if set(pair) <= fits and wanted(dict(pair))}


def served_rows(backend, seed):
    axes = AXES | {"backend": (backend,)}
    return covering(axes, wanted_pairs(backend), SERVED, seed, slow={"replicas"})


def refused_rows():
    """Each such pair, with all else plain, since a refusal hides what stands beside it."""
    return [PLAIN | dict(pair) for pair in sorted(PAIRS - SERVED)]
