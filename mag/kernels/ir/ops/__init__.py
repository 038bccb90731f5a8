"""The ops that models are written in: one file an op, on the pattern of `base.Op`.

A step is sessions x q tokens, and a value has a row for each. Fields marked "fused" are filled
only by `fusion.py`; a backend runs an op with or without them.

Importing, tracing and costing need no torch. Only references and random weights import it, when
they run. The names below are for brevity: an op works without being listed here.
"""

from mag.kernels.ir.ops.append_kv import AppendKV, KVCache
from mag.kernels.ir.ops.argmax import Argmax
from mag.kernels.ir.ops.attention import Attention
from mag.kernels.ir.ops.base import Case, Cost, Op, OpPart, Value, substitute
from mag.kernels.ir.ops.concat import ColumnSlice, Concat
from mag.kernels.ir.ops.dynamic_conv import DynamicConv
from mag.kernels.ir.ops.embedding import Embedding
from mag.kernels.ir.ops.experts import Experts
from mag.kernels.ir.ops.expression import Activation
from mag.kernels.ir.ops.formula import Code, Formula
from mag.kernels.ir.ops.gated_delta_rule import GatedDeltaRule
from mag.kernels.ir.ops.gather_row import GatherRow
from mag.kernels.ir.ops.linear import GEMM, Linear
from mag.kernels.ir.ops.norm import RMSNorm
from mag.kernels.ir.ops.prepare_batch import PrepareBatch
from mag.kernels.ir.ops.rowwise import RowWise
from mag.kernels.ir.ops.sample import Sample
from mag.kernels.ir.ops.selective_scan import SelectiveScan
from mag.kernels.ir.ops.short_conv import CONV_RING, CausalConv1d, ShortConv
from mag.kernels.ir.ops.topk_router import TopKRouter

__all__ = [
    "CONV_RING",
    "GEMM",
    "Activation",
    "AppendKV",
    "Argmax",
    "Attention",
    "Case",
    "CausalConv1d",
    "Code",
    "ColumnSlice",
    "Concat",
    "Cost",
    "DynamicConv",
    "Embedding",
    "Experts",
    "Formula",
    "GatedDeltaRule",
    "GatherRow",
    "KVCache",
    "Linear",
    "Op",
    "OpPart",
    "PrepareBatch",
    "RMSNorm",
    "RowWise",
    "Sample",
    "SelectiveScan",
    "ShortConv",
    "TopKRouter",
    "Value",
    "substitute",
]
