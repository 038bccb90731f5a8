"""A checkpoint's tensors as a family asks for them: by their GGUF names, and with their shapes."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Container, Mapping

import numpy as np

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.files import quoted
from mag.formats.tensor import Floats, Tensor, computed
from mag.kernels.ops import Scaling
from mag.kernels.weights import Q4_MIN, Q8, Weight

HF_NAMES = {  # GGUF's name, and Hugging Face's in most families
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
}
_HF_ROOTS = ("model.language_model.", "model.")
_LAYOUTS = {"none": None, "q8": Q8, "q4": Q4_MIN}
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_NOT_TEXT = re.compile(r"(model\.)?(visual|mtp)\.|.*\.rotary_emb\.inv_freq$")


class Parts:
    """The top of a model, or after `layer`, one of its layers."""

    def __init__(self, checkpoint: Checkpoint, hf_names: Mapping[str, str] = HF_NAMES) -> None:
        self.config = checkpoint.config
        self.gguf = checkpoint.format == "gguf"
        self.width = self.config.integer("embedding_length", "hidden_size")
        self.eps = self.config.number("attention.layer_norm_rms_epsilon", "rms_norm_eps")
        self.index = 0  # of the layer
        self._checkpoint = checkpoint
        self._names = {} if self.gguf else hf_names
        self._unused = set(checkpoint.tensors)  # shared with the layers
        roots = (r for r in _HF_ROOTS if any(name.startswith(r) for name in checkpoint.tensors))
        self._prefix = "" if self.gguf else next(roots, "")

    def layer(self, index: int) -> Parts:
        layer = copy.copy(self)
        layer.index = index
        layer._prefix += f"blk.{index}." if self.gguf else f"layers.{index}."
        return layer

    def integer(self, *keys: str, default: int | None = None) -> int:
        """A setting that may differ from layer to layer."""
        return self.config.layer_integer(self.index, *keys, default=default)

    def error(self, problem: str) -> MagError:
        return MagError(f"{self._checkpoint.path} {problem}")

    def has(self, name: str) -> bool:
        return self._spelling(name) in self._checkpoint.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._take(self._spelling(name), shape)

    def split(self, fused: str, rows: Mapping[str, int], *stack: int) -> list[Tensor]:
        """Matrices of the model's width, which a file holds apart or one below the other."""
        if not self.has(fused):
            return [self.tensor(name, *stack, count, self.width) for name, count in rows.items()]
        whole, counts = self.tensor(fused, *stack, sum(rows.values()), self.width), [*rows.values()]
        return [whole.rows(sum(counts[:i]), count) for i, count in enumerate(counts)]

    def stack(self, name: str, count: int, *shape: int) -> Tensor:
        """Experts that are stored one to a tensor. `name` has {} for an expert's number."""
        matrices = [self.tensor(name.format(i), *shape) for i in range(count)]
        if len({matrix.encoding for matrix in matrices}) > 1:
            raise self.error(f"mixes types among the experts like {matrices[0].name}")
        return Tensor.stacked(self._prefix + name.format("*"), matrices)

    def weight(self, tensor: Tensor, *, exact: bool = False) -> Weight:
        """`exact` is for routers and gates: they are tiny, and rounding them changes decisions."""
        if tensor.shape[-1] % 32:
            raise self.error(f"has rows of {tensor.shape[-1]} in {tensor.name}: no multiple of 32")
        return tensor.weight(None if exact else _LAYOUTS[self._checkpoint.quantize])

    def matrix(self, name: str, *shape: int, exact: bool = False) -> Weight:
        return self.weight(self.tensor(name, *shape), exact=exact)

    def row(self, name: str) -> Weight:
        """A float matrix [1, width], which files also store as a vector."""
        found = self._checkpoint.tensors.get(self._spelling(name))
        shape = (self.width,) if found and len(found.shape) == 1 else (1, self.width)
        tensor = self.tensor(name, *shape)
        row = Tensor(tensor.name, (1, self.width), tensor.encoding, tensor.fetch)
        return self.weight(row, exact=True)

    def floats(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensor(name, *shape)
        if tensor.encoding.layout.quantised:
            raise self.error(f"holds {tensor.name} as {tensor.encoding.name}: it must be floats")
        return tensor

    def vector(self, name: str, size: int, change: Callable[[Floats], Floats] = np.copy) -> Weight:
        tensor = self.floats(name, size)
        return computed(tensor.name, (size,), lambda: change(tensor.floats()))

    def norm(self, name: str, size: int | None = None, *, offset: float = 0) -> Scaling:
        return Scaling(self.vector(name, size or self.width, lambda w: w + offset), self.eps)

    def embedding_and_head(self) -> tuple[Weight, Weight]:
        """One weight twice if they are tied. Neither is rounded to fewer than 8 bits."""
        shape = self.config.integer("vocab_size"), self.width
        layout = None if self._checkpoint.quantize == "none" else Q8
        embedding = self.tensor("token_embd", *shape).weight(layout)
        head = "output.weight" if self.gguf else "lm_head.weight"
        tied = self.config.get("tie_word_embeddings")
        if tied or (tied is None and head not in self._checkpoint.tensors):
            self._unused.discard(head)
            return embedding, embedding
        return embedding, self._take(head, shape).weight(layout)

    def check_all_used(self, spare_layers: Container[int] = ()) -> None:
        """A tensor that the family did not ask for is maths that it would silently leave out."""

        def spare(name: str) -> bool:
            block = _BLOCK.match(name)
            return int(block[1]) in spare_layers if block else bool(_NOT_TEXT.match(name))

        if unused := [name for name in self._unused if not spare(name)]:
            raise self.error(
                f"holds tensor {quoted(min(unused))}, which is not supported in a "
                f"{self._checkpoint.architecture} model"
            )

    def _spelling(self, name: str) -> str:
        bare = self._prefix + self._names.get(name, name)
        return bare if bare in self._checkpoint.tensors else f"{bare}.weight"

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._checkpoint.tensors.get(name)
        if tensor is None:
            raise self.error(f"lacks tensor {name}")
        if tensor.shape != shape:
            found, wanted = list(tensor.shape), list(shape)
            raise self.error(f"holds {name} as {found}, but its settings call for {wanted}")
        self._unused.discard(name)
        return tensor
