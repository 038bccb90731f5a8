"""Write a GGUF file with a real model's exact shapes and seeded random weights.

Speed and memory depend on shapes and tensor types, not on weight values, so such a file stands in
for the real one where that cannot be had. Its output text is noise. Embeddings dominate the
residual stream, so that routing varies by token. The tokenizer has one token a byte.

    python bench/reference_model.py OUT.gguf [--model NAME] [--small] [--layers N]
                                             [--experts TYPE] [--mtp]
"""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

Kind = gguf.GGMLQuantizationType
Q4_0, Q5_0, Q5_1, Q8_0, F32 = Kind.Q4_0, Kind.Q5_0, Kind.Q5_1, Kind.Q8_0, Kind.F32
Q4_K, Q5_K, Q6_K, MXFP4 = Kind.Q4_K, Kind.Q5_K, Kind.Q6_K, Kind.MXFP4
LOW_BITS = {  # with the place of a block's scale
    **{Kind.Q2_K: 80, Kind.Q3_K: 108},
    **{Kind[f"IQ{name}"]: 0 for name in ("1_S", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S")},
}
GATE_UP = "gate", "up"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind
    mean: float | np.ndarray
    std: float


class Recipe(NamedTuple):
    architecture: str
    vocab: int
    settings: dict[str, Any]
    tensors: list[Spec]


def matrix(name: str, *shape: int, kind: Kind = Q8_0, gain: float = 1.0) -> Spec:
    return Spec(name + ".weight", shape, kind, 0.0, gain * shape[-1] ** -0.5)


def norm(name: str, *shape: int, gain: float = 1.0) -> Spec:
    return Spec(name + ".weight", shape, F32, gain, 0.05 * gain)


def blocks(count: int, layer: Callable[[int], Iterator[Spec]]) -> list[Spec]:
    return [s._replace(name=f"blk.{i}.{s.name}") for i in range(count) for s in layer(i)]


def qwen(small: bool, *, sizes: tuple[int, ...]) -> Recipe:
    """UD-Q4_K_XL. The 35B's types are the published file's; the dense one's add up to its size."""
    layers, width, heads, kv_heads, k_heads, v_heads, inner, experts, active = sizes
    vocab, dim, delta_dim, moe = 248320, 256, 128, bool(experts)
    if small:
        layers, width, heads, kv_heads, k_heads, v_heads, inner = 4, 512, 4, 2, 2, 4, 256
        vocab, experts, active = 2048, 16, 4
    values, channels = v_heads * delta_dim, (2 * k_heads + v_heads) * delta_dim
    low, middle, high = (Q8_0, Q8_0, Q8_0) if moe else (Q4_K, Q5_K, Q6_K)

    def layer(i: int) -> Iterator[Spec]:
        yield from (norm("attn_norm", width), norm("post_attention_norm", width))
        if i % 4 == 3:
            yield matrix("attn_q", 2 * heads * dim, width, kind=low)
            yield from (matrix(f"attn_{x}", kv_heads * dim, width, kind=low) for x in "kv")
            yield matrix("attn_output", width, heads * dim, kind=low, gain=0.5)
            yield from (norm(f"attn_{x}_norm", dim) for x in "qk")
        else:
            yield matrix("attn_qkv", channels, width, kind=high)
            yield matrix("attn_gate", values, width, kind=middle)
            yield matrix("ssm_conv1d", channels, 4, kind=F32)
            yield Spec("ssm_dt.bias", (v_heads,), F32, -2.0, 0.5)
            yield Spec("ssm_a", (v_heads,), F32, -1.0, 0.15)
            yield from (matrix(f"ssm_{x}", v_heads, width, kind=F32) for x in ("beta", "alpha"))
            yield norm("ssm_norm", delta_dim)
            yield matrix("ssm_out", width, values, gain=0.25)
        if moe:
            yield matrix("ffn_gate_inp", experts, width, kind=F32)
            yield from (matrix(f"ffn_{x}_exps", experts, inner, width, kind=Q4_K) for x in GATE_UP)
            yield matrix(
                "ffn_down_exps", experts, width, inner, kind=Q5_1 if inner % 256 else Q5_K, gain=0.5
            )
            yield matrix("ffn_gate_inp_shexp", width, kind=F32)
        suffix = "_shexp" if moe else ""
        yield from (matrix(f"ffn_{x}{suffix}", inner, width, kind=low) for x in GATE_UP)
        yield matrix(f"ffn_down{suffix}", width, inner, kind=high if i % 2 else low, gain=0.25)

    routing = {
        "expert_count": experts,
        "expert_used_count": active,
        "expert_feed_forward_length": inner,
        "expert_shared_feed_forward_length": inner,
    }
    settings = {
        **common(layers, width, heads, kv_heads, dim),
        **(routing if moe else {"feed_forward_length": inner}),
        **recurrence(v_heads, delta_dim, k_heads, delta_dim),
        "full_attention_interval": 4,
        "rope.dimension_count": dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
    }
    ends = [
        Spec("token_embd.weight", (vocab, width), low, 0.0, 1.0),
        norm("output_norm", width),
        matrix("output", vocab, width, kind=high, gain=3.0),
    ]
    return Recipe("qwen35moe" if moe else "qwen35", vocab, settings, ends + blocks(layers, layer))


def qwen4(small: bool, *, sizes: tuple[int, ...], hashes: int, indexer_dim: int) -> Recipe:
    """Qwen3.6's layers, with hyper-connections in Q8_0, an indexer and a table in 4.5 bits.

    Each of the table's 16 heads has about so many `hashes`.
    """
    recipe = qwen(small, sizes=sizes)
    layers, width = (recipe.settings[key] for key in ("block_count", "embedding_length"))
    every, rank = 4 * width, 64 if small else 320
    rows = [(1000 if small else hashes) + 2 * head + 1 for head in range(16)]

    def connection(name: str) -> Iterator[Spec]:
        yield norm(f"{name}_norm", every, gain=2.0)
        yield from (matrix(f"{name}_down", rank, every), matrix(f"{name}_up", every, rank))

    def layer(i: int) -> Iterator[Spec]:
        for name in ("hc_attn", "hc_ffn"):
            yield from (*connection(name), matrix(f"{name}_inject", 4, every, kind=F32))
        if i % 4 == 3:
            for x, heads in (("q", 4), ("k", 1)):
                yield matrix(f"indexer.{x}_proj", heads * indexer_dim, width)
                yield norm(f"indexer.{x}_norm", indexer_dim)
        if i == 1:
            yield from (matrix("ple_key", every, width), matrix("ple_value", width, width))
            yield from (norm(f"ple_norm_{x}", every) for x in ("key", "query", "conv"))
            yield matrix("ple_conv1d", every, 4, kind=F32, gain=0.25)

    settings = {
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": indexer_dim,
        "attention.indexer.top_k": 128 if small else 2048,
        "attention.compress_ratios": [4 * (i % 4 == 3) for i in range(layers)],
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": recipe.vocab - 3,
        "ple.layer_multipliers": np.array([2**44 + 7, 2**43 + 2**21 + 3, 2**42 + 2**33 + 1]),
        "ple.head_offsets": np.cumsum([0, *rows[:-1]]),
        "ple.head_vocab_sizes": np.array(rows),
        "embedding_length_per_layer_input": width // 16,
    }
    norms = ".attn_norm.weight", ".post_attention_norm.weight", "output_norm.weight"
    tensors = [spec for spec in recipe.tensors if not spec.name.endswith(norms)]
    tensors += [*connection("output_hc"), *blocks(layers, layer)]
    tensors.append(Spec("per_layer_token_embd.weight", (sum(rows), width // 16), Q4_0, 0.0, 1.0))
    return Recipe("qwen4exp", recipe.vocab, recipe.settings | settings, tensors)


def first_layers(recipe: Recipe, count: int) -> Recipe:
    """For a model that is too large for the machine."""
    layers = recipe.settings["block_count"]
    dropped = tuple(f"blk.{i}." for i in range(count, layers))
    lists = {
        k: v[:count] for k, v in recipe.settings.items() if type(v) is list and len(v) == layers
    }
    lists.pop("rope.dimension_sections", None)
    return recipe._replace(
        settings=recipe.settings | lists | {"block_count": min(count, layers)},
        tensors=[spec for spec in recipe.tensors if not spec.name.startswith(dropped)],
    )


def with_experts_in(recipe: Recipe, kind: Kind) -> Recipe:
    """Those whose rows are no multiple of 256 get 4.5 bits, as llama.cpp would give them."""

    def changed(spec: Spec) -> Spec:
        own = Q4_0 if spec.shape[-1] % 256 else kind
        return spec._replace(kind=own) if spec.name.endswith("_exps.weight") else spec

    return recipe._replace(tensors=[*map(changed, recipe.tensors)])


def with_mtp(recipe: Recipe) -> Recipe:
    """Qwen's head is one more attention block. It comes last, so no other weight changes."""
    layers, width = (recipe.settings[key] for key in ("block_count", "embedding_length"))
    last = f"blk.{layers - 1}."
    head = [
        *(s._replace(name=s.name[len(last) :]) for s in recipe.tensors if s.name.startswith(last)),
        *(norm(f"nextn.{name}", width) for name in ("enorm", "hnorm", "shared_head_norm")),
        matrix("nextn.eh_proj", width, 2 * width),
    ]
    return recipe._replace(
        settings=recipe.settings | {"block_count": layers + 1, "nextn_predict_layers": 1},
        tensors=recipe.tensors + [s._replace(name=f"blk.{layers}.{s.name}") for s in head],
    )


def gemma(small: bool) -> Recipe:
    """26B-A4B's quantisation-aware release: every matrix but the routers is Q4_0."""
    sizes = (30, 2816, 262144, 16, 8, 2, 2112, 128, 1024)
    layers, width, vocab, heads, near_heads, far_heads, inner, experts, window = (
        (6, 352, 2048, 4, 2, 1, 288, 16, 100) if small else sizes
    )
    slides = [i % 6 < 5 for i in range(layers)]
    kv_heads = [near_heads if sliding else far_heads for sliding in slides]
    q4 = partial(matrix, kind=Q4_0)

    def layer(i: int) -> Iterator[Spec]:
        dim = 256 if slides[i] else 512
        yield q4("attn_q", heads * dim, width)
        yield from (q4(f"attn_{x}", kv_heads[i] * dim, width) for x in ("kv" if slides[i] else "k"))
        yield from (norm("attn_q_norm", dim), norm("attn_k_norm", dim, gain=dim**-0.5))
        yield q4("attn_output", width, heads * dim)
        yield from (q4(f"ffn_{x}", inner, width) for x in GATE_UP)
        yield q4("ffn_down", width, inner)
        yield matrix("ffn_gate_inp", experts, width, kind=F32)
        yield Spec("ffn_gate_inp.scale", (width,), F32, width**0.5, 1.0)
        yield q4("ffn_gate_up_exps", experts, 2 * inner // 3, width)
        yield q4("ffn_down_exps", experts, width, inner // 3)
        yield Spec("ffn_down_exps.scale", (experts,), F32, 1.0, 0.05)
        inside = "attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
        yield from (norm(name, width) for name in inside)
        yield from (norm(f"post_{x}_norm", width, gain=0.5) for x in ("attention", "ffw"))
        yield norm("layer_output_scale", 1)

    settings = {
        **common(layers, width, heads, kv_heads, 512),
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": slides,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner // 3,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }
    ends = [
        q4("token_embd", vocab, width, gain=4.0),
        Spec("output_norm.weight", (width,), F32, 0.0, 1.0),  # or the tied head would echo
        Spec("rope_freqs.weight", (256,), F32, np.where(np.arange(256) < 64, 1, 1e30), 0.0),
    ]
    return Recipe("gemma4", vocab, settings, ends + blocks(layers, layer))


def nemotron(small: bool) -> Recipe:
    """3 Nano at Q4_K_M. Its rows are no multiple of 256, so Q5_0 and Q8_0 replace Q4_K and Q6_K."""
    pattern = "MEMEM*E" if small else "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    sizes = (2688, 131072, 32, 64, 8, 1856, 128)
    width, vocab, heads, ssm_heads, groups, inner, experts = (
        (384, 2048, 8, 8, 2, 192, 16) if small else sizes
    )
    values, channels = 64 * ssm_heads, 64 * ssm_heads + 2 * groups * 128
    q5 = partial(matrix, kind=Q5_0)

    def layer(i: int) -> Iterator[Spec]:
        yield norm("attn_norm", width)
        if pattern[i] == "M":
            yield q5("ssm_in", values + channels + ssm_heads, width)
            yield matrix("ssm_conv1d", channels, 4, kind=F32)
            yield Spec("ssm_conv1d.bias", (channels,), F32, 0.0, 0.1)
            yield Spec("ssm_dt.bias", (ssm_heads,), F32, -2.0, 0.5)
            yield Spec("ssm_a", (ssm_heads, 1), F32, -1.0, 0.15)
            yield Spec("ssm_d", (ssm_heads, 1), F32, 1.0, 0.1)
            yield norm("ssm_norm", groups, values // groups)
            yield matrix("ssm_out", width, values, kind=Q4_K, gain=0.15)
        elif pattern[i] == "*":
            yield from (q5("attn_q", heads * 128, width), q5("attn_k", 256, width))
            yield matrix("attn_v", 256, width)
            yield matrix("attn_output", width, heads * 128, kind=Q4_K, gain=0.5)
        else:
            down = partial(matrix, kind=Q8_0 if pattern[:i].count("E") % 2 else Q5_0, gain=0.1)
            yield matrix("ffn_gate_inp", experts, width, kind=F32)
            yield Spec("exp_probs_b.bias", (experts,), F32, 0.0, 0.005)
            yield q5("ffn_up_exps", experts, inner, width)
            yield down("ffn_down_exps", experts, width, inner)
            yield q5("ffn_up_shexp", 2 * inner, width)
            yield down("ffn_down_shexp", width, 2 * inner)

    settings = {
        **common(len(pattern), width, heads, [2 * (kind == "*") for kind in pattern], 128),
        **recurrence(ssm_heads, 64, groups, 128),
        "attention.layer_norm_epsilon": 1e-6,
        "feed_forward_length": [inner * (kind == "E") for kind in pattern],
        "expert_count": experts,
        "expert_used_count": 6,
        "expert_feed_forward_length": inner,
        "expert_shared_feed_forward_length": 2 * inner,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    ends = [
        Spec("token_embd.weight", (vocab, width), Q5_0, 0.0, 1.0),
        norm("output_norm", width),
        matrix("output", vocab, width, gain=3.0),
    ]
    return Recipe("nemotron_h_moe", vocab, settings, ends + blocks(len(pattern), layer))


def gpt_oss(small: bool) -> Recipe:
    """20B as ggml-org publishes it: experts in MXFP4, and other matrices in Q8_0."""
    layers, width, vocab, heads, kv_heads, experts = (
        (4, 320, 2048, 8, 1, 16) if small else (24, 2880, 201088, 64, 8, 32)
    )

    def biased(name: str, *shape: int, kind: Kind = Q8_0, gain: float = 1.0) -> Iterator[Spec]:
        yield matrix(name, *shape, kind=kind, gain=gain)
        yield Spec(f"{name}.bias", shape[:-1], F32, 0.0, 0.02 * gain)

    def layer(_: int) -> Iterator[Spec]:
        yield from (norm(name, width) for name in ("attn_norm", "post_attention_norm"))
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            yield from biased(f"attn_{name}", 64 * count, width)
        yield Spec("attn_sinks.weight", (heads,), F32, 2.0, 1.0)
        yield from biased("attn_output", width, 64 * heads, gain=0.3)
        yield from biased("ffn_gate_inp", experts, width, kind=F32)
        for name, gain in (("gate", 1.0), ("up", 1.0), ("down", 0.1)):
            yield from biased(f"ffn_{name}_exps", experts, width, width, kind=MXFP4, gain=gain)

    settings = {
        **common(layers, width, heads, kv_heads, 64),
        "context_length": 131072,
        "attention.sliding_window": 128,
        "feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": width,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "rope.scaling.yarn_truncate": False,
    }
    ends = [
        Spec("token_embd.weight", (vocab, width), Q8_0, 0.0, 1.0),
        norm("output_norm", width),
        matrix("output", vocab, width, gain=3.0),
    ]
    return Recipe("gpt-oss", vocab, settings, ends + blocks(layers, layer))


def glm_flash(small: bool) -> Recipe:
    """4.7-Flash, with Qwen3.6-35B's types."""
    layers, width, vocab, heads, dense, inner, experts = (
        (3, 512, 2048, 4, 512, 256, 16) if small else (47, 2048, 154880, 20, 10240, 1536, 64)
    )

    def layer(i: int) -> Iterator[Spec]:
        yield from (norm(name, width) for name in ("attn_norm", "ffn_norm"))
        yield from (matrix("attn_q_a", 768, width), norm("attn_q_a_norm", 768))
        yield from (matrix("attn_kv_a_mqa", 576, width), norm("attn_kv_a_norm", 512))
        yield from (matrix("attn_q_b", 256 * heads, 768), matrix("attn_k_b", heads, 512, 192))
        yield matrix("attn_v_b", heads, 256, 512)
        yield matrix("attn_output", width, 256 * heads, gain=0.5)
        suffix, own = ("_shexp", inner) if i else ("", dense)
        yield from (matrix(f"ffn_{x}{suffix}", own, width) for x in GATE_UP)
        yield matrix(f"ffn_down{suffix}", width, own, gain=0.25)
        if i:
            yield matrix("ffn_gate_inp", experts, width, kind=F32)
            yield Spec("exp_probs_b.bias", (experts,), F32, 0.0, 0.005)
            yield from (matrix(f"ffn_{x}_exps", experts, inner, width, kind=Q4_K) for x in GATE_UP)
            yield matrix("ffn_down_exps", experts, width, inner, kind=Q5_K, gain=0.25)

    settings = {
        **common(layers, width, heads, 1, 576),
        "context_length": 202752,
        "attention.value_length": 512,
        **{f"attention.{x}_length_mla": 256 for x in ("key", "value")},
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "feed_forward_length": dense,
        "leading_dense_block_count": 1,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_shared_count": 1,
        "expert_feed_forward_length": inner,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.8,
        "rope.dimension_count": 64,
        "rope.freq_base": 1e6,
    }
    ends = [
        Spec("token_embd.weight", (vocab, width), Q8_0, 0.0, 1.0),
        norm("output_norm", width),
        matrix("output", vocab, width, gain=3.0),
    ]
    return Recipe("deepseek2", vocab, settings, ends + blocks(layers, layer))


QWEN_35B = 40, 2048, 16, 2, 16, 32, 512, 256, 8
FLASH_NEXT = 48, 2560, 24, 2, 16, 48, 640, 512, 10
MODELS: dict[
    str, Callable[[bool], Recipe]
] = {  # by their ids in mag's catalog, where they are in it
    "qwen3.6-35b-a3b": partial(qwen, sizes=QWEN_35B),
    "qwen3.6-27b": partial(qwen, sizes=(64, 5120, 24, 4, 16, 48, 17408, 0, 0)),
    "qwen3.8-flash-next": partial(qwen4, sizes=FLASH_NEXT, hashes=20_000_000, indexer_dim=128),
    # Assumed: Qwen3.6-35B's shapes, the defaults of transformers, and a table of 11.5 GB.
    "qwen4-35b-a3b": partial(qwen4, sizes=QWEN_35B, hashes=10_000_000, indexer_dim=256),
    "glm-4.7-flash": glm_flash,
    "gemma-4-26b-a4b": gemma,
    "nemotron-3-nano-30b-a3b": nemotron,
    "gpt-oss-20b": gpt_oss,
}


def common(layers: int, width: int, heads: int, kv_heads: object, dim: int) -> dict[str, Any]:
    return {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def recurrence(heads: int, dim: int, groups: int, state: int) -> dict[str, int]:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * dim,
    }


def random_tensor(rng: np.random.Generator, spec: Spec) -> np.ndarray:
    """Random bytes as codes, under scales that give the wanted spread: no quantiser is run."""
    _, shape, kind, mean, std = spec
    if kind == F32:
        return rng.normal(mean, std, shape).astype(np.float32)
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // per_block
    raw = rng.bit_generator.random_raw(-(-count * block_bytes // 8)).view(np.uint8)
    data = raw[: count * block_bytes].reshape(count, block_bytes)
    if kind == Q8_0:
        data[data == 128] = 0  # quantisers never write -128
        data[:, :2] = np.array([std / 73.5], np.float16).view(np.uint8)
    elif kind in (Q4_0, Q5_0):  # the codes' mean is -1/2, so the scales alternate in sign
        scale = np.array([std / (4.6 if kind == Q4_0 else 9.2)], np.float16)
        data[::2, :2], data[1::2, :2] = scale.view(np.uint8), (-scale).view(np.uint8)
    elif kind == Q5_1:
        data[:, :4] = np.array([std / 9.2, -15.5 * std / 9.2], np.float16).view(np.uint8)
    elif kind == MXFP4:  # a power of two, times codes whose spread is 2.9
        data[:, 0] = 127 + round(np.log2(std / 2.9))
    elif kind in LOW_BITS:  # the spread is measured with a scale of 1
        scale = data[:, LOW_BITS[kind] :][:, :2]
        scale[:] = 0, 0x3C
        if kind == Kind.Q2_K:  # a minimum of 1.5 times the scale centres the codes
            data[:, :16], data[:, 82:] = (data[:, :16] & 15) * 17, (0, 0x3E)
        own = np.array([1, 1.5], np.float16) * float(std / gguf.dequantize(data[:256], kind).std())
        scale[:] = own[:1].view(np.uint8)
        if kind == Kind.Q2_K:
            data[:, 82:] = own[1:].view(np.uint8)
    elif kind == Q6_K:
        data[:, -2:] = np.array([std / 1366], np.float16).view(np.uint8)
    else:  # each sub-block's minimum equals its scale, so the weights centre on zero
        spread, middle = (169, 7.5) if kind == Q4_K else (338, 15.5)
        data[:, :4] = np.array([std / spread, middle * std / spread], np.float16).view(np.uint8)
        data[:, 8:12] = data[:, 4:8]
        data[:, 12:16] = (data[:, 12:16] & 15) * 17
    return data.reshape(*shape[:-1], -1)


def add_tokenizer(
    w: gguf.GGUFWriter, vocab: int, further: tuple[str, ...] = (), template: str = TEMPLATE
) -> None:
    """`further` are control tokens beside ChatML's."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [b for b in range(256) if b not in visible]
    special = [*further, "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [chr(b if b in visible else 256 + hidden.index(b)) for b in range(256)] + ["~~"]
    tokens += [f"\u0120w{i}" for i in range(vocab - len(tokens) - len(special))] + special
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("qwen35")
    w.add_token_list(tokens)
    w.add_token_types([1] * (vocab - len(special)) + [3] * len(special))
    w.add_token_merges(["~ ~"])
    w.add_bos_token_id(vocab - 3)
    w.add_eos_token_id(vocab - 1)
    w.add_add_bos_token(False)
    w.add_chat_template(template)


def write(path: Path, recipe: Recipe) -> None:
    w = gguf.GGUFWriter(path, recipe.architecture)
    for key, value in recipe.settings.items():
        types = gguf.GGUFValueType
        value, each = (value.tolist(), types.UINT64) if type(value) is np.ndarray else (value, None)
        stored_as = types.UINT32 if type(value) is int else types.get_type(value)
        w.add_key_value(f"{recipe.architecture}.{key}", value, stored_as, each)
    w.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    add_tokenizer(w, recipe.vocab)
    for name, shape, kind, _, _ in recipe.tensors:
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = int(np.prod(shape)) // per_block * block_bytes
        w.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    w.close()
    sizes = [path.stat().st_size, *(info.nbytes for info in w.tensors[0].values())]
    *starts, end = accumulate(w.ggml_pad(size, w.data_alignment) for size in sizes)
    os.truncate(path, end)

    def fill(number: int) -> None:
        with path.open("r+b") as file:
            file.seek(starts[number])
            file.write(random_tensor(np.random.default_rng(number), recipe.tensors[number]).data)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
        list(threads.map(fill, range(len(starts))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", choices=MODELS, default="qwen3.6-35b-a3b")
    parser.add_argument("--small", action="store_true", help="a few narrow layers")
    parser.add_argument("--mtp", action="store_true", help="add an MTP head, which guesses wrong")
    parser.add_argument("--layers", type=int, help="only the first so many")
    parser.add_argument("--experts", choices=[kind.name for kind in LOW_BITS], help="their type")
    args = parser.parse_args()
    if args.mtp and not args.model.startswith("qwen3.6"):
        parser.error("--mtp is for the Qwen3.6 models")
    recipe = MODELS[args.model](args.small)
    recipe = first_layers(recipe, args.layers) if args.layers else recipe
    recipe = with_experts_in(recipe, Kind[args.experts]) if args.experts else recipe
    write(args.out, with_mtp(recipe) if args.mtp else recipe)
