"""The ops that models are written in: one file an op, on the pattern of `base.Op`.

A step is sessions x q tokens, and a value has a row for each. Fields marked "fused" are filled
only by `fusion.py`; a backend runs an op with or without them.

Importing, tracing and costing need no torch. Only references and random weights import it, when
they run. The names below are for brevity: an op works without being listed here.
"""

from mag.kernels.ops.act_and_mul import ActAndMul, Activation
from mag.kernels.ops.append_kv import AppendKV, KVCache
from mag.kernels.ops.argmax import Argmax
from mag.kernels.ops.attention import Attention
from mag.kernels.ops.base import Case, Cost, Op, OpPart, Value, substitute
from mag.kernels.ops.concat import ColumnSlice, Concat
from mag.kernels.ops.dynamic_conv import DynamicConv
from mag.kernels.ops.embedding import Embedding
from mag.kernels.ops.experts import Experts
from mag.kernels.ops.gated_delta_rule import GatedDeltaRule
from mag.kernels.ops.gather_row import GatherRow
from mag.kernels.ops.linear import GEMM, Linear
from mag.kernels.ops.norm import Norm, RMSNorm
from mag.kernels.ops.prepare_batch import PrepareBatch
from mag.kernels.ops.residual_add import ResidualAdd
from mag.kernels.ops.sample import Sample
from mag.kernels.ops.selective_scan import SelectiveScan
from mag.kernels.ops.short_conv import CONV_RING, CausalConv1d, ShortConv
from mag.kernels.ops.softcap import Softcap
from mag.kernels.ops.topk_router import TopKRouter

__all__ = [
    "CONV_RING",
    "GEMM",
    "ActAndMul",
    "Activation",
    "AppendKV",
    "Argmax",
    "Attention",
    "Case",
    "CausalConv1d",
    "ColumnSlice",
    "Concat",
    "Cost",
    "DynamicConv",
    "Embedding",
    "Experts",
    "GatedDeltaRule",
    "GatherRow",
    "KVCache",
    "Linear",
    "Norm",
    "Op",
    "OpPart",
    "PrepareBatch",
    "RMSNorm",
    "ResidualAdd",
    "Sample",
    "SelectiveScan",
    "ShortConv",
    "Softcap",
    "TopKRouter",
    "Value",
    "substitute",
]
