"""Models for tests: tiny seeded random ones in the published spellings, and real ones."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from mag import library
from tests.support.configs import realistic_routing as realistic_routing
from tests.support.configs import tiny_config
from tests.support.convert import convert
from tests.support.shapes import hf_shapes, ngram_hashes

FAMILIES = (
    *("llama", "granitemoe", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe"),
    *("gemma4", "gemma4moe", "nemotron_h", "nemotron_h_moe", "lfm2", "lfm2moe"),
    *("smollm3", "qwen3next", "glm4moe", "minimax_m2", "ministral3", "gpt_oss"),
    *("qwen4exp", "glm4moelite"),
)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Published templates and configs, which the repository does not carry. Where they are at hand,
# tests run on them as well as on our own.
PUBLISHED = Path(__file__).parents[3] / "shared" / "models"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
USER_DEFINED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
PLAIN_TOKENS = 257  # a token for each byte, whose id is the byte, and "~~"
VOCABULARY = PLAIN_TOKENS + len(CONTROL) + len(USER_DEFINED)


def real_model(hub_id):
    """The folder of a real model, downloaded if need be. For tests marked `weights`."""
    return library.resolve(hub_id).path


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def tiny_model(
    folder,
    family="llama",
    format="gguf",
    context=4096,
    *,
    seed=0,
    template=CHATML,
    settings=None,
    **gguf_options,
):
    """Writes `folder`/tiny-FAMILY, or that name with .gguf (Q8_0, unless `kind` says otherwise).

    Special tokens get logits near zero, far below the best, so a reply runs to its limit.
    `settings` overrides entries of config.json; `gguf_options` are those of `convert`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(family) | {"max_position_embeddings": context, "vocab_size": VOCABULARY}
    config |= {"bos_token_id": PLAIN_TOKENS, "eos_token_id": PLAIN_TOKENS}
    if config.get("hidden_size_per_layer_input"):
        config["vocab_size_per_layer_input"] = VOCABULARY
    config = {key: value for key, value in (config | (settings or {})).items() if value is not None}
    if format == "hf":
        return _write_folder(folder / f"tiny-{family}", family, config, seed, template)
    with tempfile.TemporaryDirectory() as scratch:
        source = _write_folder(Path(scratch), family, config, seed, template)
        options = {"pre": "gpt-2", "kind": "Q8_0"} | gguf_options
        return convert(source, folder / f"tiny-{family}.gguf", **options)


def _random(rng, name, shape, family):
    values = rng.standard_normal(shape, np.float32)
    qwen, gemma = family.startswith(("qwen35", "qwen3next", "qwen4")), family.startswith("gemma4")
    if gemma and name.endswith("q_norm.weight"):  # it stands in for the scale of the scores
        return 0.05 * values + 0.25
    if gemma and name.endswith("model.norm.weight"):  # or the tied head would echo each token
        return np.sign(values)
    if re.search(r"(mixer|mlp)\.experts\.\d+\.down_proj", name):  # so that one tie turns little
        values *= 0.25
    if family.startswith("qwen4") and name.endswith("hc_norm.weight"):
        return 0.4 * values + 1.5  # since a mixer halves its input
    if "ngram_embedding" in name:
        return values
    if name.endswith(("layer_scalar", "expert_scale")):
        return 0.15 * values + 0.7
    if name.endswith(("router.scale", ".D")):
        return 2 * values + 8 if gemma else 0.2 * values + 1
    if re.search(r"norm(_[12f]|_key|_query|_conv)?\.weight$", name):
        return 0.2 * values + (0 if qwen and "linear_attn" not in name else 1)
    if name.endswith("sinks"):
        return values + 3
    if family == "gpt_oss" and name.endswith("_proj"):  # so that some pass the activation's limit
        return values * (3 if "gate_up" in name else 0.1) * shape[1] ** -0.5
    if name.endswith(("_proj.bias", "_proj_bias")):
        return 0.5 * values
    if name.endswith(("A_log", "dt_bias")):
        return 0.5 * values - 1.5
    if name == "lm_head.weight" or (gemma and name.endswith("embed_tokens.weight")):
        values *= 3
        values[PLAIN_TOKENS:] *= 0.01
    embeds = name.endswith(("embed_tokens.weight", "embeddings.weight")) and not gemma
    return values if embeds else values * shape[-1] ** -0.5


def _write_folder(folder, family, config, seed, template):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    tensors = {name: _random(rng, name, shape, family) for name, shape in hf_shapes(config).items()}
    tensors |= ngram_hashes(config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if family.startswith(("qwen35", "qwen4", "gemma4")):
        text = config | {"model_type": config["model_type"] + "_text"}
        config = {key: config[key] for key in ("model_type", "tie_word_embeddings")}
        config["text_config"] = text
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(b) if chr(b) in alphabet else next(stand_ins) for b in range(256)]
    vocabulary = {token: i for i, token in enumerate([*letters, "~~"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("~", "~")]))  # llama.cpp needs one merge
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(t, special=t in CONTROL, normalized=False) for t in CONTROL + USER_DEFINED]
    )
    return tokenizer
