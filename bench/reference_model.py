"""Write the reference GGUF: Qwen3.6-35B-A3B's exact shapes with seeded random weights.

Speed and memory depend on shapes and tensor types, not on weight values, so this file stands in
for the real one where that cannot be had. Its output text is noise. Types follow the published
UD-Q4_K_XL file: routed experts Q4_K (gate, up) and Q5_K (down), other matrices Q8_0, routers F32.
Embeddings dominate the residual stream, so that routing varies by token. The tokenizer has one
token a byte.

    python bench/reference_model.py OUT.gguf [--small]
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

Kind = gguf.GGMLQuantizationType
Q4_K, Q5_K, Q8_0, F32 = Kind.Q4_K, Kind.Q5_K, Kind.Q8_0, Kind.F32
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    layers: int = 40
    width: int = 2048
    vocab: int = 248320
    heads: int = 16
    kv_heads: int = 2
    head_dim: int = 256
    delta_k_heads: int = 16
    delta_v_heads: int = 32
    delta_dim: int = 128
    experts: int = 256
    active: int = 8
    expert_width: int = 512


SMALL = Shape(
    layers=4,
    width=512,
    vocab=2048,
    heads=4,
    delta_k_heads=2,
    delta_v_heads=4,
    experts=16,
    active=4,
    expert_width=256,
)


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind
    mean: float
    std: float


def matrix(name: str, *shape: int, kind: Kind = Q8_0, gain: float = 1.0) -> Spec:
    return Spec(name + ".weight", shape, kind, 0.0, gain * shape[-1] ** -0.5)


def norm(name: str, size: int) -> Spec:
    return Spec(name + ".weight", (size,), F32, 1.0, 0.05)


def tensors(s: Shape) -> Iterator[Spec]:
    values = s.delta_v_heads * s.delta_dim
    conv = 2 * s.delta_k_heads * s.delta_dim + values
    yield Spec("token_embd.weight", (s.vocab, s.width), Q8_0, 0.0, 1.0)
    yield norm("output_norm", s.width)
    yield matrix("output", s.vocab, s.width, gain=3.0)
    for i in range(s.layers):
        b = f"blk.{i}."
        yield norm(b + "attn_norm", s.width)
        yield norm(b + "post_attention_norm", s.width)
        if i % 4 == 3:
            yield matrix(b + "attn_q", 2 * s.heads * s.head_dim, s.width)
            yield matrix(b + "attn_k", s.kv_heads * s.head_dim, s.width)
            yield matrix(b + "attn_v", s.kv_heads * s.head_dim, s.width)
            yield matrix(b + "attn_output", s.width, s.heads * s.head_dim, gain=0.5)
            yield norm(b + "attn_q_norm", s.head_dim)
            yield norm(b + "attn_k_norm", s.head_dim)
        else:
            yield matrix(b + "attn_qkv", conv, s.width)
            yield matrix(b + "attn_gate", values, s.width)
            yield matrix(b + "ssm_conv1d", conv, 4, kind=F32)
            yield Spec(b + "ssm_dt.bias", (s.delta_v_heads,), F32, -2.0, 0.5)
            yield Spec(b + "ssm_a", (s.delta_v_heads,), F32, -1.0, 0.15)
            yield matrix(b + "ssm_beta", s.delta_v_heads, s.width, kind=F32)
            yield matrix(b + "ssm_alpha", s.delta_v_heads, s.width, kind=F32)
            yield norm(b + "ssm_norm", s.delta_dim)
            yield matrix(b + "ssm_out", s.width, values, gain=0.25)
        yield matrix(b + "ffn_gate_inp", s.experts, s.width, kind=F32)
        yield matrix(b + "ffn_gate_exps", s.experts, s.expert_width, s.width, kind=Q4_K)
        yield matrix(b + "ffn_up_exps", s.experts, s.expert_width, s.width, kind=Q4_K)
        yield matrix(b + "ffn_down_exps", s.experts, s.width, s.expert_width, kind=Q5_K, gain=0.5)
        yield matrix(b + "ffn_gate_inp_shexp", s.width, kind=F32)
        yield matrix(b + "ffn_gate_shexp", s.expert_width, s.width)
        yield matrix(b + "ffn_up_shexp", s.expert_width, s.width)
        yield matrix(b + "ffn_down_shexp", s.width, s.expert_width, gain=0.25)


def random_tensor(rng: np.random.Generator, spec: Spec) -> np.ndarray:
    """Random bytes as codes, under scales that give the wanted spread: no quantiser is run."""
    _, shape, kind, mean, std = spec
    if kind == F32:
        return rng.normal(mean, std, shape).astype(np.float32)
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // per_block
    raw = rng.bit_generator.random_raw(-(-count * block_bytes // 8)).view(np.uint8)
    blocks = raw[: count * block_bytes].reshape(count, block_bytes)
    if kind == Q8_0:
        blocks[blocks == 128] = 0  # quantisers never write -128
        blocks[:, :2] = np.array([std / 73.5], np.float16).view(np.uint8)
    else:  # each sub-block's minimum equals its scale, so the weights centre on zero
        spread, middle = (169, 7.5) if kind == Q4_K else (338, 15.5)
        blocks[:, :4] = np.array([std / spread, middle * std / spread], np.float16).view(np.uint8)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return blocks.reshape(*shape[:-1], -1)


def add_tokenizer(w: gguf.GGUFWriter, vocab: int) -> None:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [b for b in range(256) if b not in visible]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [chr(b if b in visible else 256 + hidden.index(b)) for b in range(256)] + ["~~"]
    tokens += [f"\u0120w{i}" for i in range(vocab - len(tokens) - len(special))] + special
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("qwen35")
    w.add_token_list(tokens)
    w.add_token_types([1] * (vocab - 3) + [3] * 3)
    w.add_token_merges(["~ ~"])
    w.add_bos_token_id(vocab - 3)
    w.add_eos_token_id(vocab - 1)
    w.add_add_bos_token(False)
    w.add_chat_template(TEMPLATE)


def write(path: Path, s: Shape) -> None:
    w = gguf.GGUFWriter(path, "qwen35moe")
    for key, value in {
        "block_count": s.layers,
        "context_length": 262144,
        "embedding_length": s.width,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "expert_count": s.experts,
        "expert_used_count": s.active,
        "expert_feed_forward_length": s.expert_width,
        "expert_shared_feed_forward_length": s.expert_width,
        "ssm.conv_kernel": 4,
        "ssm.state_size": s.delta_dim,
        "ssm.group_count": s.delta_k_heads,
        "ssm.time_step_rank": s.delta_v_heads,
        "ssm.inner_size": s.delta_v_heads * s.delta_dim,
        "full_attention_interval": 4,
        "rope.dimension_count": s.head_dim // 4,
    }.items():
        w.add_uint32("qwen35moe." + key, value)
    w.add_rope_dimension_sections([11, 11, 10, 0])
    w.add_rope_freq_base(1e7)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    add_tokenizer(w, s.vocab)
    for name, shape, kind, _, _ in tensors(s):
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = int(np.prod(shape)) // per_block * block_bytes
        w.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for spec in tensors(s):
        w.write_tensor_data(random_tensor(rng, spec))
    w.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--small", action="store_true", help="4 narrow layers, about 25 MB")
    args = parser.parse_args()
    write(args.out, SMALL if args.small else Shape())
