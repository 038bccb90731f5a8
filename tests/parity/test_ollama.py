"""Models that Ollama itself has converted, against llama.cpp's layout of the same weights."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time

import numpy as np
import ollama
import pytest
from safetensors.numpy import load_file, save_file

from mag.formats import open_checkpoint
from mag.formats.gguf_header import read_header
from mag.formats.ollama.contents import from_ollama
from mag.library.local import files_of
from mag.models import trace
from tests.formats.test_ollama_layouts import TOKENS, embeddings
from tests.support.convert import convert
from tests.support.logits import PROSE, mean_kl, prose_tokens, reference_logits
from tests.support.models import SMOLLM, edit_json, real_model, tiny_model
from tests.support.pooling import TEXTS, encoder_gguf, tiny_encoder
from tests.support.vision import tiny_vision_model

PROGRAM = os.environ.get("MAG_TEST_OLLAMA")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs MAG_TEST_OLLAMA: the `ollama` program")

CLASSES = {
    "llama": "LlamaForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3next": "Qwen3NextForCausalLM",
    "qwen35": "Qwen3_5ForConditionalGeneration",
    "qwen35moe": "Qwen3_5MoeForConditionalGeneration",
    **dict.fromkeys(("gemma4", "gemma4moe"), "Gemma4ForConditionalGeneration"),
    "glm4moelite": "Glm4MoeLiteForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "NemotronHForCausalLM"),
    "lfm2": "Lfm2ForCausalLM",
    "lfm2moe": "Lfm2MoeForCausalLM",
}
SETTINGS = {
    "llama": {"head_dim": 64, "attention_bias": True},
    "nemotron_h_moe": {"moe_latent_size": 32},
    "gpt_oss": {"experts_per_token": 2, "initial_context_length": 96},  # as it is published
    "lfm2": {"rope_theta": 50000.0},
}
OPENAI_NAMES = {
    "model.layers": "block",
    "model.embed_tokens": "embedding",
    "lm_head": "unembedding",
    "model.norm.weight": "norm.scale",
    "input_layernorm.weight": "attn.norm.scale",
    "post_attention_layernorm.weight": "mlp.norm.scale",
    "self_attn": "attn",
    "o_proj": "out",
    "router": "gate",
    "experts.gate_up_proj": "mlp1",
    "experts.down_proj": "mlp2",
    "_(blocks|scales)": r"_weight.\1",
}


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    """From a folder of safetensors to its manifest, by a server with a home of its own."""
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}

    client = ollama.Client(address, trust_env=False)

    def answers():
        with contextlib.suppress(ConnectionError):
            return client.list()

    def convert_folder(folder, name, model_class, quantize=None):
        edit_json(folder / "config.json", architectures=[model_class])
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): client.create_blob(path) for path in paths}
        try:
            client.create(name, quantize=quantize, files=files, parameters={"temperature": 0.25})
        except ollama.ResponseError as error:
            if "unsupported architecture" not in str(error):
                raise
            pytest.skip(f"this Ollama does not convert {model_class}")
        manifest = home / ".ollama/models/manifests/registry.ollama.ai/library" / name / "latest"
        assert from_ollama(read_header(files_of(manifest)[0]).metadata)
        return manifest

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([PROGRAM, "serve"], env=env, **quiet) as server:
        try:
            while not answers():
                assert server.poll() is None
                time.sleep(0.2)
            yield convert_folder
        finally:
            server.terminate()


def in_float16(folder, change=lambda tensors: None):
    """Rounds the weights, so that Ollama's own rounding changes few."""
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: w.astype(np.float16).astype(np.float32) for name, w in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def experts_apart(tensors):
    """As Qwen3-Next is published."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        root = name.removesuffix("gate_up_proj")
        stacks = (*np.split(tensors.pop(name), 2, axis=1), tensors.pop(f"{root}down_proj"))
        for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{root}{e}.{kind}_proj.weight": w.copy() for e, w in enumerate(stack)}


def in_mxfp4(folder):
    """Publishes gpt-oss's experts as blocks and scales, and returns a model of the same numbers."""
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = tensors.pop(name).shape
        shape = count, rows, columns // 32
        tensors[f"{name}_blocks"] = rng.integers(0, 256, (*shape, 16), np.uint8)
        tensors[f"{name}_scales"] = rng.integers(120, 124, shape, np.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


@pytest.mark.parametrize("family", CLASSES)
def test_the_logits_are_those_of_the_model_that_it_converted(tmp_path, create, measured, family):
    folder = tiny_model(tmp_path, family, "hf", settings=SETTINGS.get(family))
    in_float16(folder)
    if family == "gpt_oss":
        usual = in_mxfp4(folder)
    else:
        usual = convert(folder, tmp_path / "usual.gguf", pre="gpt-2", kind="F32")
    expected = reference_logits(usual, TOKENS)
    if family == "qwen3next":
        in_float16(folder, experts_apart)
        config = json.loads((folder / "config.json").read_text())
        edit_json(folder / "config.json", **config["rope_parameters"])
    manifest = create(folder, family, CLASSES[family])
    measured("KL", kl := mean_kl(expected, reference_logits(manifest, TOKENS)))
    assert kl < 1e-9
    assert open_checkpoint(manifest).sampling_defaults == {"temperature": 0.25}
    if family != "gpt_oss":
        rounded = create(folder, f"{family}-q8", CLASSES[family], "q8_0")
        measured("KL in Q8_0", kl := mean_kl(expected, reference_logits(rounded, TOKENS)))
        assert kl < 0.05


def test_gpt_oss_may_come_from_openais_own_checkpoint(tmp_path, create):
    folder = tiny_model(tmp_path, "gpt_oss", "hf", 768, settings=SETTINGS["gpt_oss"])
    in_float16(folder)
    expected = reference_logits(in_mxfp4(folder), TOKENS)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    for old, new in OPENAI_NAMES.items():
        tensors = {re.sub(old, new, name): w for name, w in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(
        folder / "config.json", max_position_embeddings=0, rope_scaling_factor=8, num_experts=4
    )
    manifest = create(folder, "openai", CLASSES["gpt_oss"])
    assert mean_kl(expected, reference_logits(manifest, TOKENS)) < 1e-9


@pytest.mark.weights
def test_real_weights_and_their_tokenizer_come_through(tmp_path, create, measured):
    folder = shutil.copytree(real_model(SMOLLM), tmp_path / "model")
    manifest, tokens = create(folder, "smollm", CLASSES["llama"]), prose_tokens(folder, 128)
    text = f"{PROSE} 12345 naïve\n\n\tx"
    ours, theirs = (open_checkpoint(path).tokenizer for path in (folder, manifest))
    assert theirs.encode(text, special=True) == ours.encode(text, special=True)
    measured(
        "KL", kl := mean_kl(reference_logits(folder, tokens), reference_logits(manifest, tokens))
    )
    assert kl < 1e-6


@pytest.mark.parametrize("name", ["qwen35", "gemma4", "gemma4moe"])
def test_the_encoder_in_its_file_sees_as_that_in_safetensors(tmp_path, create, name):
    folder, _ = tiny_vision_model(tmp_path, name)
    in_float16(folder)
    source = json.loads((folder / "tokenizer.json").read_text())["model"]
    vocabulary = {f"<0x{i:02X}>" if 128 <= i < 192 else t: i for t, i in source["vocab"].items()}
    edit_json(folder / "tokenizer.json", model=source | {"vocab": vocabulary})  # as Gemma's must be
    manifest = create(folder, f"{name}-sees", CLASSES[name])
    np.testing.assert_allclose(embeddings(manifest), embeddings(folder), atol=1e-4)
    rounded = create(folder, f"{name}-sees-q8", CLASSES[name], "q8_0")
    np.testing.assert_allclose(embeddings(rounded), embeddings(folder), atol=0.2)


def test_an_embedding_model_has_the_tensors_and_tokens_of_llama_cpps(tmp_path, create):
    folder = tiny_encoder(tmp_path / "bert")
    in_float16(folder)
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    edit_json(folder / "tokenizer_config.json", **roles)
    usual = open_checkpoint(encoder_gguf(folder, tmp_path / "usual.gguf"))
    theirs = open_checkpoint(create(folder, "bert", "BertModel"))
    assert trace(theirs).pooling == trace(usual).pooling
    for name, tensor in usual.tensors.items():
        np.testing.assert_equal(theirs.tensors[name].floats(), tensor.floats())
    for text in TEXTS:
        assert theirs.tokenizer.backend.encode(text).ids == usual.tokenizer.backend.encode(text).ids
