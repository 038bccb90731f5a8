"""A size in a model's settings may be wrong. Nothing is divided by it or built to it unchecked."""

import json
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels.ir.reference import ReferenceSession
from mag.models import trace
from mag.models.vision import Size, find_encoder
from mag.models.vision.qwen import MOST_TOKENS
from tests.support.damage import rewrite
from tests.support.models import FAMILIES, edit_json, tiny_model
from tests.support.vision import tiny_vision_model


def with_setting(checkpoint, key, value):
    config = replace(checkpoint.config, values={**checkpoint.config.values, key: value})
    return replace(checkpoint, config=config)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("format", ["hf", "gguf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_number_in_turn_is_taken_or_refused_in_little_memory(tmp_path, family, format):
    sound = open_checkpoint(tiny_model(tmp_path, family, format))
    trace(sound)
    numbers = [key for key, value in sound.config.values.items() if type(value) in (int, float)]
    tracemalloc.start()
    try:
        for key in numbers:
            for value in (0, 1, 2**24):
                with suppress(MagError):
                    trace(with_setting(sound, key, value))
                assert tracemalloc.get_traced_memory()[1] < 16 << 20, (key, value)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("gpt_oss", "expert_count", 0, "has no experts"),
        ("gpt_oss", "rope.freq_base", 1, "RoPE base of 1: it must be over 1"),
        ("gpt_oss", "attention.key_length", 2**24, "at most 4096"),
        ("qwen3next", "ssm.state_size", 2**24, "its settings call for"),
    ],
)
def test_the_cause_is_named(tmp_path, family, key, value, cause):
    with pytest.raises(MagError, match=cause):
        trace(with_setting(open_checkpoint(tiny_model(tmp_path, family)), key, value))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("family", ["qwen3", "qwen35", "minimax_m2"])
def test_a_norm_with_a_further_axis_of_one_gives_the_same_logits(tmp_path, family, axis):
    def logits():
        return ReferenceSession().forward(trace(open_checkpoint(folder)).graph, [1, 2, 3])

    folder = tiny_model(tmp_path, family, "hf")
    expected, tensors = logits(), load_file(folder / "model.safetensors")
    tensors |= {name: np.expand_dims(t, axis) for name, t in tensors.items() if "norm" in name}
    rewrite(folder / "model.safetensors", save(tensors, {"format": "pt"}))
    assert logits().equal(expected)


def encoder_of(folder):
    checkpoint = open_checkpoint(folder)
    return find_encoder(checkpoint, trace(checkpoint).graph)


@pytest.mark.parametrize("kind", ["qwen35", "gemma4", "smolvlm"])
def test_vision_heads_must_divide_the_width(tmp_path, kind):
    folder, _ = tiny_vision_model(tmp_path, kind)
    own = json.loads((folder / "config.json").read_text())["vision_config"]
    key = "num_heads" if kind == "qwen35" else "num_attention_heads"
    for count in (7, 2**16, *[own["hidden_size"] // 2] * (kind != "smolvlm")):
        edit_json(folder / "config.json", vision_config=own | {key: count})
        with pytest.raises(MagError, match=f"into {count} heads"):
            encoder_of(folder)


def test_an_image_is_not_scaled_up_past_the_limit(tmp_path):
    folder, _ = tiny_vision_model(tmp_path, "qwen35")
    edit_json(folder / "preprocessor_config.json", min_pixels=2**30)
    assert encoder_of(folder).layout(Size(16, 16)) == [MOST_TOKENS]
