"""mag: a local inference engine for coding agents."""

from mag.errors import MagError

__version__ = "0.1.0"
__all__ = ["MagError", "__version__"]
