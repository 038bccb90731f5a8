"""mag: a local inference engine for coding agents."""

from typing import TYPE_CHECKING, Any

from mag.errors import MagError
from mag.system.clock import sharpen_monotonic
from mag.version import __version__

if TYPE_CHECKING:
    from mag.llm import LLM

__all__ = ["LLM", "MagError", "__version__"]

sharpen_monotonic()


def __getattr__(name: str) -> Any:
    """`LLM` is imported at first use, since every command imports this package."""
    if name != "LLM":
        raise AttributeError(f"module 'mag' has no attribute {name!r}")
    from mag.llm import LLM

    return LLM
