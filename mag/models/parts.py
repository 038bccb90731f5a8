"""A checkpoint's tensors as a family asks for them: by their GGUF names, and with their shapes."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.encodings import E4M3
from mag.formats.files import quoted
from mag.formats.origin import Format, Order, Origin, Source
from mag.formats.row_table import row_table
from mag.formats.tensor import Floats, Tensor, computed
from mag.kernels.ir.ops import CONV_RING, RMSNorm
from mag.kernels.ir.weights import F16, Q4_MIN, Q8, Layout, RowTable, Weight

T = TypeVar("T")

# GGUF's name, and those of safetensors in most families. {} is for experts stored one to a tensor.
HF_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_gate_exps": "mlp.experts.gate_proj mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj mlp.experts.{}.down_proj",
}
HF_ROOTS = (
    *("model.language_model.", "language_model.model.", "model.text_model.", "backbone."),
    *("model.", "bert.", "roberta."),
)
_LAYOUTS = {"none": None, "q8": Q8, "q4": Q4_MIN}
_EPS_KEYS = (
    *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
    *("rms_norm_eps", "layer_norm_epsilon", "norm_eps", "layer_norm_eps"),
)
_MOST_LAYERS = 1024  # an `Outline` has every tensor, so nothing else would end its trace
_BLOCK = re.compile(r"(?:blk|model\.layers)\.(\d{1,9})\.")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|mtp|(vision|audio)_(tower|embedder)|embed_(vision|audio))\."
    r"|(model\.)?(multi_modal_projector|vision_model|connector)\."
    r"|(v|a|mm)\."  # Ollama's GGUF files hold the vision and audio models too
    r"|.*\.rotary_emb\.inv_freq$"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Outline(Checkpoint):
    """Settings without files: it has whatever tensors its family insists on, and no others."""

    invent: Callable[[str, tuple[int, ...]], Tensor]  # from GGUF's name and the shape


class Parts:
    """The settings and weights of a model's top, or after `layer`, of one of its layers."""

    def __init__(
        self, checkpoint: Checkpoint, hf_names: Mapping[str, str] = HF_NAMES, layers: str = "layers"
    ) -> None:
        self._layers = "blk" if checkpoint.format == "gguf" else layers
        self.config = checkpoint.config
        self.gguf = checkpoint.format == "gguf"
        self.width = self.config.integer("embedding_length", "hidden_size")
        self.eps = self.config.number(*_EPS_KEYS)
        self.index = 0  # of the layer
        self._checkpoint, self._tensors = checkpoint, checkpoint.tensors
        self._names = {} if self.gguf else hf_names
        self._hf_names, self._hf_layers = hf_names, layers
        self._other: Format = "hf" if self.gguf else "gguf"
        self._in_layer = False
        self._unused = set(self._tensors)  # shared with the layers
        roots = (r for r in HF_ROOTS if any(name.startswith(r) for name in self._tensors))
        self._prefix = "" if self.gguf else next(roots, "")

    def layer(self, index: int) -> Parts:
        if index >= _MOST_LAYERS:
            raise self.error(f"has over {_MOST_LAYERS} layers, which is not supported")
        layer = copy.copy(self)
        layer.index, layer._in_layer = index, True
        layer._prefix += f"{self._layers}.{index}."
        return layer

    def outside(self) -> Parts:
        """For a head, which safetensors name without the root of the model's other tensors."""
        top = copy.copy(self)
        top._prefix = ""
        return top

    def integer(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """A setting that may differ from layer to layer."""
        return self.config.layer_integer(self.index, *keys, default=default, least=least)

    def kind(self, meanings: Mapping[object, T], *keys: str, default: T | None = None) -> T:
        """The meaning of this layer's entry in a list, or in a text with a letter for each."""
        kinds = self.config.get(*keys)
        if kinds is None and default is not None:
            return default
        listed = isinstance(kinds, list | str) and self.index < len(kinds)
        kind = kinds[self.index] if listed else None
        if not isinstance(kind, str | int) or kind not in meanings:
            problem = f"gives layer {self.index} the type {quoted(kind)}, which is not supported"
            raise self.error(problem)
        return meanings[kind]

    def error(self, problem: str) -> MagError:
        return MagError(f"{self._checkpoint.label} {problem}")

    def has(self, name: str) -> bool:
        return self._spelling(name).format(0) in self._tensors

    def quantised(self, name: str) -> bool:
        """Whether the file holds it so."""
        tensor = self._tensors.get(self._spelling(name))
        return bool(tensor and tensor.encoding.weights > 1)

    def skip(self, *names: str) -> None:
        """Tensors that some files carry and no model reads."""
        self._unused.difference_update(map(self._spelling, names))

    def tensor(self, name: str, *shape: int) -> Tensor:
        spelling = self._spelling(name)
        if "{}" not in spelling or not self.has(name):
            tensor = self._take(name, spelling.format(0), shape)
            adaptable = self._in_layer and len(shape) == 2
            return replace(tensor, origin=self._origin(name, shape)) if adaptable else tensor
        matrices = [self._take(name, spelling.format(i), shape[1:]) for i in range(shape[0])]
        if len({matrix.encoding for matrix in matrices}) > 1:
            raise self.error(f"mixes types among the experts like {matrices[0].name}")
        return Tensor.stacked(spelling.format("*"), matrices)

    def split(
        self, fused: str, rows: Mapping[str, int], *stack: int, columns: int = 0
    ) -> list[Tensor]:
        """Matrices, by default of the model's width, held apart or one below the other."""
        columns = columns or self.width
        if not self.has(fused):
            return [self.tensor(name, *stack, count, columns) for name, count in rows.items()]
        return self.runs(fused, [*rows.values()], *stack, columns=columns)

    def runs(self, name: str, counts: list[int], *stack: int, columns: int = 0) -> list[Tensor]:
        """Likewise with so many rows each, one below the other."""
        whole = self.tensor(name, *stack, sum(counts), columns or self.width)
        return [whole.rows(sum(counts[:i]), count) for i, count in enumerate(counts)]

    def converted(
        self, matrix: Tensor, rows: Order | None = None, columns: Order | None = None
    ) -> Tensor:
        """Notes, for adapters, that GGUF has the rows and columns of safetensors in this order."""
        if not (matrix.origin and (other := matrix.origin.get(self._other))):
            return matrix
        orders = (o if self.gguf or o is None else np.argsort(o) for o in (rows, columns))
        return replace(matrix, origin=matrix.origin | {self._other: other.take(*orders)})

    def elsewhere(self, matrix: Tensor, name: str, count: int, rows: Order | None = None) -> Tensor:
        """Notes, for adapters, that the other format has it in another matrix, of `count` rows."""
        other = self._origin(name, (count, matrix.shape[1]))[self._other].take(rows)
        return replace(matrix, origin=(matrix.origin or {}) | {self._other: other})

    def weight(self, tensor: Tensor, *, exact: bool = False) -> Weight:
        """`exact` is for routers and gates: they are tiny, and rounding them changes decisions."""
        return self._weight(tensor, None if exact else _LAYOUTS[self._checkpoint.quantize])

    def matrix(self, name: str, *shape: int, exact: bool = False) -> Weight:
        return self.weight(self.tensor(name, *shape), exact=exact)

    def sensitive(self, name: str, *shape: int) -> Weight:
        """A matrix whose inputs have outliers that 8 bits would not do for. It keeps 16."""
        return self._weight(
            self.tensor(name, *shape), None if self._checkpoint.quantize == "none" else F16
        )

    def row(self, name: str) -> Weight:
        """A float matrix [1, width], which files also store as a vector."""
        tensor = self._squeezed(name, 1, self.width)
        row = Tensor(tensor.name, (1, self.width), tensor.encoding, tensor.fetch)
        row = replace(
            tensor if len(tensor.shape) == 2 else row, origin=self._origin(name, row.shape)
        )
        return self.weight(row, exact=True)

    def floats(self, name: str, *shape: int) -> Tensor:
        """Axes of length 1 do not count, since formats differ in them."""
        tensor = self._squeezed(name, *shape)
        if tensor.encoding.weights > 1:
            raise self.error(f"holds {tensor.name} as {tensor.encoding.name}: it must be floats")
        return tensor

    def vector(
        self, name: str, size: int, change: Callable[[Floats], Floats] = np.copy, *, rows: int = 1
    ) -> Weight:
        """The file may hold it in several `rows`. `change` gets it flat."""
        tensor = self.floats(name, rows, size // rows)
        return computed(tensor.name, (size,), lambda: change(tensor.floats().ravel()))

    def bias(self, matrix: str, size: int, order: npt.NDArray[np.intp] | None = None) -> Weight:
        """`order` is that in which the matrix's rows were taken."""
        return self.vector(f"{matrix}.bias", size, np.copy if order is None else lambda b: b[order])

    def taps(self, name: str, channels: int, count: int) -> Weight:
        if count > CONV_RING:
            raise self.error(f"has convolutions of {count} taps: at most {CONV_RING} are supported")
        tensor = self.floats(name, channels, count)
        return computed(tensor.name, (channels, count), tensor.floats)

    def norm(
        self, name: str, size: int | None = None, *, offset: float = 0, times: Floats | float = 1
    ) -> RMSNorm:
        weight = self.vector(name, size or self.width, lambda w: (w + offset) * times)
        return RMSNorm(weight, self.eps)

    def table(self, name: str, width: int) -> Weight:
        """A row for each token, never rounded to fewer than 8 bits."""
        return self._finely(self.tensor(name, self.config.integer("vocab_size"), width))

    def row_table(self, name: str, columns: int, *, about: int = 1) -> RowTable:
        """A matrix that stays on disk, whole or in shards. An outline's has `about` rows."""
        if isinstance(self._checkpoint, Outline):
            return RowTable.of(self.tensor(name, about, columns).weight())
        numbered = itertools.takewhile(self.has, (f"{name}.shard_{n}" for n in itertools.count()))
        shards = []
        for each in [*numbered] or [name]:
            found = self._tensors.get(self._spelling(each))
            shards.append(self.tensor(each, max(found.shape[0], 1) if found else about, columns))
        if shards[0].encoding is not E4M3:
            return row_table(shards)
        return row_table(shards, self.floats(f"{name}.weight_scale", 1).floats().item())

    def integers(self, name: str, size: int) -> tuple[int, ...]:
        """They are read at once. An outline's are ones."""
        tensor = self.tensor(name, size)
        if isinstance(self._checkpoint, Outline):
            return (1,) * size
        return tuple(tensor.fetch(0, 1).view("<i8").ravel().tolist())

    def embedding_and_head(self) -> tuple[Weight, Weight]:
        """One weight twice if they are tied.

        A head in the file counts whatever the settings say: fine-tunes untie it and leave them.
        """
        embedding = self.table("token_embd", self.width)
        head = "output.weight" if self.gguf else "lm_head.weight"
        if self._prefix == "language_model.model.":
            head = f"language_model.{head}"
        tied = self.config.get("tie_embedding", "tie_word_embeddings")
        if head not in self._tensors and (tied or tied is None):
            return embedding, embedding
        return embedding, self._finely(self._take("output", head, embedding.shape))

    def check_all_used(self, spare_layers: Container[int] = ()) -> None:
        """A tensor that the family did not ask for is maths that it would silently leave out."""

        def spare(name: str) -> bool:
            block = _BLOCK.match(name)
            return bool((block and int(block[1]) in spare_layers) or _NOT_TEXT.match(name))

        if 0 in spare_layers:
            raise self.error("has no layers but those that predict further tokens")
        if unused := [name for name in self._unused if not spare(name)]:
            raise self.error(
                f"holds tensor {quoted(min(unused))}, which is not supported in a "
                f"{self._checkpoint.architecture} model"
            )

    def _spelling(self, name: str) -> str:
        """The one that the file has, or else the first."""
        if name.endswith(".bias") and name not in self._names:
            matrix = self._spelling(name.removesuffix(".bias"))
            return f"{matrix.removesuffix('.weight')}.bias"
        spellings = self._names.get(name, name).split()
        for bare in spellings:
            for full in (self._prefix + bare, f"{self._prefix}{bare}.weight"):
                if full.format(0) in self._tensors:
                    return full
        return f"{self._prefix}{spellings[0]}.weight"

    def _origin(self, name: str, shape: tuple[int, ...]) -> Origin:
        spellings = self._hf_names.get(name, name).split()
        names = tuple(f"{self._hf_layers}.{self.index}.{each}" for each in spellings)
        return {"gguf": Source((f"blk.{self.index}.{name}",), shape), "hf": Source(names, shape)}

    def _squeezed(self, name: str, *shape: int) -> Tensor:
        found = self._tensors.get(self._spelling(name))
        wanted = _long_axes(shape)
        alike = found and _long_axes(found.shape) == wanted
        return self.tensor(name, *(found.shape if found and alike else wanted))

    def _finely(self, tensor: Tensor) -> Weight:
        return self._weight(tensor, None if self._checkpoint.quantize == "none" else Q8)

    def _weight(self, tensor: Tensor, layout: Layout | None) -> Weight:
        if tensor.shape[-1] % 32:
            raise self.error(f"has rows of {tensor.shape[-1]} in {tensor.name}: no multiple of 32")
        return tensor.weight(layout)

    def _take(self, name: str, spelling: str, shape: tuple[int, ...]) -> Tensor:
        if isinstance(self._checkpoint, Outline):
            return self._checkpoint.invent(name, shape)
        tensor = self._tensors.get(spelling)
        if tensor is None:
            raise self.error(f"lacks tensor {spelling}")
        if tensor.shape != shape:
            found, wanted = list(tensor.shape), list(shape)
            raise self.error(f"holds {spelling} as {found}, but its settings call for {wanted}")
        self._unused.discard(spelling)
        return tensor


def _long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1) or (1,)
