"""Fills the gaps in which DRAM would be idle, such as while a decode step routes its tokens.

A kernel with such a gap has the end of the next large matrix brought to the L2 cache. The blocks
that read that end are the ones that cannot start early. Weights that are read once are the first
to leave L2, so the experts in between do not push it out.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

from mag.kernels.backends.triton.core.cuda_source import CudaLaunch, Pointer
from mag.kernels.backends.triton.core.launch import Launch

LATER = {"later": Pointer(0, "i32"), "later_bytes": 0}  # a kernel's last arguments, until set here


def with_prefetches(launches: Sequence[Launch]) -> list[Launch]:
    result = list(launches)
    own = [(i, it) for i, it in enumerate(launches) if isinstance(it, CudaLaunch)]
    for place, (i, launch) in enumerate(own):
        later = (it.matrix for _, it in own[place + 1 :] if len(it.matrix) >= launch.spare_bytes)
        if launch.spare_bytes and (matrix := next(later, None)):
            last = struct.pack("Qi4x", matrix.stop - launch.spare_bytes, launch.spare_bytes)
            result[i] = replace(launch, arguments=launch.arguments[: -len(last)] + last)
    return result
