"""How far from its reference a kernel may be: the op's measured rounding, times a margin."""

import torch

from mag.kernels.ir.ops import Case
from mag.kernels.runtime.backend import Backend

# Errors in float32 are a few last bits, and vary most with the order of sums. Those in 8 bits
# come from the rounding of seeded inputs, which is the same on every machine.
_MARGINS = {"float32": 16, "float16": 4, "int8": 1.4}


def limit(backend: Backend, case: Case) -> float:
    """The largest relative RMS error that passes."""
    precisions = ["float32"]
    if backend.half == torch.float16:
        precisions.append("float16")
    if backend.rounds_to_8_bits(case.op, case.kv):
        precisions.append("int8")
    measured = case.op.rounding(case.kv)._asdict()
    return float(max(_MARGINS[name] * measured[name] for name in precisions))
