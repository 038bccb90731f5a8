"""A vision encoder's settings and tensors, by their names in an `mmproj` file."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.config import Config
from mag.formats.files import quoted, read_object
from mag.formats.tensor import Tensor

LANCZOS, BICUBIC = 1, 3  # as Pillow and the processors' settings number them

_VISUAL = re.compile(
    r"(model\.)?(visual|vision_(model|tower|embedder)|embed_vision|connector)\.|v\.|mm\.(?!a\.)"
)
_LAYER = re.compile(r"(?<=^v\.blk\.)\d+")
_SUFFIX = re.compile(r"\.(weight|bias|(in|out)put_(min|max))$")


class Tower:
    """It notes each tensor that an encoder asks for, and those are what is loaded."""

    def __init__(self, checkpoint: Checkpoint, processor: Config | None = None) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.gguf = checkpoint.format == "gguf"
        self.processor = processor or Config(checkpoint.path, {})
        self.tensors: dict[str, Tensor] = {}
        self.names: Mapping[str, str] = {}  # the spellings in safetensors. {} is a layer's number
        self._unused = set(filter(_VISUAL.match, checkpoint.tensors))

    @classmethod
    def within(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint, _processor(checkpoint.path))

    @property
    def nbytes(self) -> int:
        """Once loaded. Quantised tensors are held in 16 bits."""
        sizes = ((math.prod(t.shape), t.encoding.name == "F32") for t in self.tensors.values())
        return sum(size * (4 if wide else 2) for size, wide in sizes)

    def integer(self, gguf: str, *keys: str, default: int | None = None) -> int:
        keys = (f"vision.{gguf}",) if self.gguf else tuple(f"vision_config.{k}" for k in keys)
        return self.config.integer(*keys, default=default)

    def heads(self, key: str, width: int, *, rotary: bool, default: int | None = None) -> int:
        """Their number. RoPE gives half of a head's pairs to rows, and half to columns."""
        count = self.integer("attention.head_count", key, default=default)
        if width % (count * (4 if rotary else 1)):
            raise self.error(f"cannot divide a vision width of {width} into {count} heads")
        return count

    def epsilon(self, key: str) -> float:
        keys = "vision.attention.layer_norm_epsilon", f"vision_config.{key}"
        return self.config.number(*keys, default=1e-6)

    def expect(self, key: str, *supported: object) -> None:
        self.config.expect(f"vision_config.{key}", *supported)

    def expect_processing(self, resample: int) -> None:
        """Refuse a processor that does not resize with this filter of Pillow's, and scale to 1."""
        c = self.processor
        c.expect("do_resize", True)
        c.expect("resample", resample)
        c.expect("do_rescale", True)
        if not math.isclose(c.number("rescale_factor", default=1 / 255), 1 / 255, rel_tol=1e-4):
            c.expect("rescale_factor", 1 / 255)

    def normalisation(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation of each colour, where 1 is the brightest."""
        self.processor.expect("do_normalize", True)
        found = []
        for key in ("image_mean", "image_std"):
            three = self.config.get(f"vision.{key}") or self.processor.get(key) or [0.5] * 3
            if not isinstance(three, list) or len(three) != 3:
                raise self.error(f"sets {key} to {quoted(three)}: it must be three numbers")
            found.append([Config(self.checkpoint.path, {key: n}).number(key) for n in three])
        return found[0], found[1]

    def error(self, problem: str) -> MagError:
        return MagError(f"{self.checkpoint.label} {problem}")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        tensor = self.checkpoint.tensors.get(self._spelling(name))
        return tensor.shape if tensor else None

    def take(self, name: str, *shape: int, stored_as: str | None = None) -> None:
        spelling = self._spelling(stored_as or name)
        if not (tensor := self.checkpoint.tensors.get(spelling)):
            raise self.error(f"lacks tensor {spelling}")
        if tensor.shape != shape:
            found, wanted = list(tensor.shape), list(shape)
            raise self.error(f"holds {spelling} as {found}, but its settings call for {wanted}")
        self._unused.discard(spelling)
        self.tensors[name] = tensor

    def biased(self, module: str, *shape: int, stored_as: str | None = None) -> None:
        """A linear layer or a LayerNorm."""
        for part, own in (("weight", shape), ("bias", shape[:1])):
            self.take(f"{module}.{part}", *own, stored_as=f"{stored_as or module}.{part}")

    def check_all_used(self) -> None:
        if self._unused:
            raise self.error(f"holds tensor {quoted(min(self._unused))}, which is not supported")

    def _spelling(self, name: str) -> str:
        """The one that the file has, or else the first."""
        if self.gguf:
            return name
        layer, general = _LAYER.search(name), _LAYER.sub("{}", name)
        module = general if general in self.names else _SUFFIX.sub("", general)
        spellings = [
            root + spelling.format(layer and layer[0]) + general.removeprefix(module)
            for spelling in self.names.get(module, module).split()
            for root in ("model.", "")
        ]
        return next((each for each in spellings if each in self.checkpoint.tensors), spellings[0])


def _processor(folder: Path) -> Config:
    """The image processor's settings. Newer folders keep them inside the processor's."""
    values = read_object(folder / "preprocessor_config.json")
    inner = read_object(folder / "processor_config.json").get("image_processor")
    values |= inner if isinstance(inner, dict) else {}
    if isinstance(size := values.get("size"), dict):
        values |= {f"size.{key}": value for key, value in size.items()}
    return Config(folder / "preprocessor_config.json", values)
