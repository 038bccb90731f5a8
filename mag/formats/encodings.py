"""The block encodings in which files store tensors."""

from dataclasses import dataclass

from mag.kernels.ir import weights as layouts
from mag.kernels.ir.weights import Layout


@dataclass(frozen=True)
class Encoding:
    """How a file stores a row: blocks of `weights` numbers in `size` bytes each."""

    name: str
    layout: Layout  # what `blocks.py` unpacks it to
    weights: int
    size: int
    scaled: bool = False  # each block ends in a float32 that multiplies its weights

    def row_bytes(self, columns: int) -> int:
        return columns // self.weights * self.size


@dataclass(frozen=True, kw_only=True)
class Affine(Encoding):
    """MLX's scale * code + bias. A block is a stream of codes, then those two numbers."""

    bits: int
    numbers: Layout  # the float type of the scale and the bias


FLOAT_NAMES = "F32", "F16", "BF16"
BYTES = Encoding("U8", Layout("u8", 8), 1, 1)  # codes or scales, until they are joined in blocks
E4M3 = Encoding("F8_E4M3", Layout("e4m3", 8), 1, 1)  # likewise
INT64 = Encoding("I64", Layout("i64", 64), 1, 8)
MXFP4_STREAM = Encoding("MLX-MXFP4", layouts.MXFP4, 32, 17)  # the codes in order, then the scale
MXFP4_OLLAMA = Encoding("OLLAMA-MXFP4", layouts.MXFP4, 32, 17)  # the scale, then those codes
NVFP4_STREAM = Encoding("MLX-NVFP4", layouts.NVFP4, 16, 9)  # likewise
FP8 = Encoding("FP8", layouts.F16, 32, 36, scaled=True)  # E4M3, which becomes floats as it is read

ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        Encoding("F32", layouts.F32, 1, 4),
        Encoding("F16", layouts.F16, 1, 2),
        Encoding("BF16", layouts.BF16, 1, 2),
        Encoding("Q8_0", layouts.Q8, 32, 34),
        Encoding("Q4_0", layouts.Q4, 32, 18),
        Encoding("Q4_1", layouts.Q4_MIN, 32, 20),
        Encoding("Q5_0", layouts.Q5, 32, 22),
        Encoding("Q5_1", layouts.Q5_MIN, 32, 24),
        Encoding("Q2_K", layouts.Q2_K, 256, 84),
        Encoding("Q3_K", layouts.Q3_K, 256, 110),
        Encoding("Q4_K", layouts.Q4_K, 256, 144),
        Encoding("Q5_K", layouts.Q5_K, 256, 176),
        Encoding("Q6_K", layouts.Q6_K, 256, 210),
        Encoding("IQ1_S", layouts.IQ1_S, 256, 50),
        Encoding("IQ1_M", layouts.IQ1_M, 256, 56),
        Encoding("IQ2_XXS", layouts.IQ2_XXS, 256, 66),
        Encoding("IQ2_XS", layouts.IQ2_XS, 256, 74),
        Encoding("IQ2_S", layouts.IQ2_S, 256, 82),
        Encoding("IQ3_XXS", layouts.IQ3_XXS, 256, 98),
        Encoding("IQ3_S", layouts.IQ3_S, 256, 110),
        Encoding("IQ4_NL", layouts.IQ4_NL, 32, 18),
        Encoding("IQ4_XS", layouts.IQ4_XS, 256, 136),
        Encoding("MXFP4", layouts.MXFP4, 32, 17),
        Encoding("NVFP4", layouts.NVFP4, 64, 36),
    )
}
