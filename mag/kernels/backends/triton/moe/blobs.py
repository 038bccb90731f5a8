"""An offloaded expert's matrices are one blob. Its *place* is its distance from the first."""

from collections.abc import Hashable
from itertools import accumulate

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.packing import matrix_bytes
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight
from mag.kernels.planning.scratch import ALIGNMENT, aligned

WORDS = tl.constexpr(ALIGNMENT // 4)  # in the unit of places and sizes


@triton.jit
def place_of(pointer: tl.tensor, home: tl.tensor) -> tl.tensor:
    return (pointer.to(tl.int64) - home.to(tl.int64)) // (4 * WORDS)


def stack_offsets(op: ops.Experts) -> list[int]:
    """The byte of a blob at which each of `op.stacks` begins."""
    return list(accumulate(map(_matrix_bytes, op.stacks[:-1]), initial=0))


def blob_bytes(op: ops.Experts) -> int:
    return sum(map(_matrix_bytes, op.stacks))


def kind_of(op: ops.Experts) -> Hashable:
    """Equal for layers whose blobs are laid out alike."""
    return tuple((stack.layout, stack.shape[1:]) for stack in op.stacks)


def _matrix_bytes(stack: Weight) -> int:
    return aligned(matrix_bytes(stack))
