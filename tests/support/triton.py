"""The Triton backend without a GPU: in Triton's interpreter, or lowered for a described card."""

import ctypes

import numpy as np
import torch

from mag.kernels.pool import HostArena
from mag.kernels.triton.backend import TritonKernels
from mag.kernels.triton.launch import Card

CARDS = {
    "sm_86": Card(86, 82, 101_376),
    "sm_90": Card(90, 132, 232_448),
    "sm_120": Card(120, 170, 101_376),
}
_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32}


def _tensor(pointer):
    memory = (ctypes.c_char * 4).from_address(pointer.address)
    return torch.frombuffer(memory, dtype=_TYPES[pointer.element])


class Interpreted(TritonKernels):
    fingerprint = "interpreter"
    token_buckets = (32, 128)

    def __init__(self, card=None):
        """With a card, launches are for compiling; without, for running here."""
        super().__init__(torch.device("cpu"), card or Card(90, 6, 232_448), ptx=bool(card))

    def arena(self, size):
        return HostArena(size)

    def compile(self, launches):
        return []

    def program(self, launches):
        def run():
            with np.errstate(all="ignore"):  # padding rows hold NaNs
                for launch in launches:
                    launch.kernel[launch.grid](*launch.values(_tensor))

        return run


def bound_for(case):
    """A key that is off by a float16 rounding may take the next code in its page."""
    return 3e-3 if case.kv == "f16" else 1e-2
