"""However a model's files are damaged, it loads or is refused in one line."""

import json
import shutil
import struct
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mag.chat import ChatFormat, Conversation, Message
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.models import trace
from tests.support.chat import READ
from tests.support.damage import dissected, rewrite, with_odd_numbers, with_settings
from tests.support.models import FAMILIES, edit_json, tiny_model
from tests.support.mutation import ODD, mutated, seeded

# Settings that the tiny models leave out, and that some family reads.
OPTIONAL = {
    "gguf": {
        "general.alignment": 32,
        "general.sampling.top_k": 20,
        "split.count": 1,
        "tokenizer.ggml.suppress_tokens": [1],
        "tokenizer.ggml.scores": [0.0] * 264,
    },
    "hf": {"quantization_config": None, "quantization": None, "partial_rotary_factor": None},
}
SCALED = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda family, format: tiny_model(folder, family, format))


def use(path):
    checkpoint = open_checkpoint(path)
    graph, tokenizer = trace(checkpoint).graph, checkpoint.tokenizer
    chat = ChatFormat(tokenizer)
    conversation = Conversation((Message("user", "some text~~<|im_end|> é\0"),), (READ,))
    prompt = chat.prompt(conversation)
    chat.constraint(conversation, prompt)
    tokens = prompt.tokens + tokenizer.encode("<|im_end|>a b", special=True)
    tokenizer.decode(range(tokenizer.vocab_size))
    assert max([*tokens, *tokenizer.stop_ids], default=0) < graph.vocabulary


def loads_or_is_refused(path):
    try:
        use(path)
    except MagError as error:
        assert str(error).isprintable() and len(str(error)) < 1000


def test_an_unchanged_model_passes_these_checks(model, tmp_path):
    source = model("qwen35moe", "gguf")
    use(
        rewrite(tmp_path / "m.gguf", with_settings(source, dissected(source)[1] | OPTIONAL["gguf"]))
    )
    use(model("qwen35moe", "hf"))


@seeded(120)
@given(family=st.sampled_from(FAMILIES), random=st.randoms(use_true_random=True))
def test_a_gguf_file_with_odd_counts_lengths_types_or_offsets(model, tmp_path, family, random):
    loads_or_is_refused(
        rewrite(tmp_path / "m.gguf", with_odd_numbers(model(family, "gguf"), random))
    )


@seeded(120)
@given(
    family=st.sampled_from(FAMILIES),
    spelling=st.sampled_from(["gpt2", "llama", "gemma4"]),
    data=st.data(),
)
def test_a_gguf_file_with_odd_settings(model, tmp_path, family, spelling, data):
    source = model(family, "gguf")
    settings = dissected(source)[1] | OPTIONAL["gguf"] | {"tokenizer.ggml.model": spelling}
    changed = with_settings(source, data.draw(mutated(settings, most=2)))
    loads_or_is_refused(rewrite(tmp_path / "m.gguf", changed))


def copy_of(source, tmp_path):
    shutil.rmtree(folder := tmp_path / "model", ignore_errors=True)
    return shutil.copytree(source, folder)


@seeded(120)
@given(family=st.sampled_from(FAMILIES), scaled=st.booleans(), data=st.data())
def test_a_folder_with_an_odd_config(model, tmp_path, family, scaled, data):
    path = copy_of(model(family, "hf"), tmp_path) / "config.json"
    config = OPTIONAL["hf"] | json.loads(path.read_text())
    if scaled and family == "llama":
        config["rope_parameters"] = SCALED | {"original_max_position_embeddings": 64}
    path.write_text(json.dumps(data.draw(mutated(config, most=2))))
    loads_or_is_refused(path.parent)


@seeded(120)
@given(
    name=st.sampled_from(["tokenizer.json", "tokenizer_config.json", "generation_config.json"]),
    data=st.data(),
)
def test_a_folder_with_an_odd_tokenizer(model, tmp_path, name, data):
    folder = copy_of(model("llama", "hf"), tmp_path)
    edit_json(folder / "generation_config.json", eos_token_id=[1], suppress_tokens=[2], top_k=5)
    content = json.loads((folder / name).read_text())
    if name == "tokenizer.json":  # or nearly every change would fall on the vocabulary
        vocabulary = content["model"]["vocab"]
        content["model"]["vocab"] = {"a": vocabulary.pop("a")}
    content = data.draw(mutated(content, most=2))
    if isinstance(inner := content.get("model"), dict) and isinstance(inner.get("vocab"), dict):
        inner["vocab"] |= vocabulary
    (folder / name).write_text(json.dumps(content))
    loads_or_is_refused(folder)


@seeded(80)
@given(
    family=st.sampled_from(["llama", "qwen35moe", "nemotron_h_moe"]),
    writer=st.sampled_from(["pt", "mlx", "mlx, quantised"]),
    data=st.data(),
)
def test_a_folder_with_an_odd_safetensors_header(model, tmp_path, family, writer, data):
    path = copy_of(model(family, "hf"), tmp_path) / "model.safetensors"
    content = path.read_bytes()
    base = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:base]) | {"__metadata__": {"format": writer[:3]}}
    if writer.endswith("quantised"):
        edit_json(path.parent / "config.json", quantization={"group_size": 32})
        name = next(name for name in entries if name.endswith("o_proj.weight"))
        (rows, columns), module = entries[name]["shape"], name.removesuffix("weight")
        for part, kind, each in (
            ("weight", "U32", 8),
            ("scales", "F32", 32),
            ("biases", "F32", 32),
        ):
            size = [0, rows * columns // each * 4]
            shape = [rows, columns // each]
            entries[module + part] = {"dtype": kind, "shape": shape, "data_offsets": size}
    whole = [{"dtype": "F32", "shape": s, "data_offsets": [0, 0]} for s in ([0], [2**70, 0, 1])]
    whole += [{"dtype": kind, "shape": [], "data_offsets": [0, 4]} for kind in ("F32", "U32")]
    header = json.dumps(data.draw(mutated(entries, (*ODD, *whole * 8)))).encode()
    length = data.draw(st.sampled_from([len(header)] * 20 + [0, len(header) + 1, 2**64 - 1]))
    rewrite(path, struct.pack("<Q", length) + header + content[base:])
    loads_or_is_refused(path.parent)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rms_norm_eps": 10**400}, "that float32 can hold"),
        ("llama", {"partial_rotary_factor": 1e308}, "that float32 can hold"),
        ("granitemoe", {"logits_scaling": 1e-320}, "that float32 can hold"),
        ("nemotron_h", {"nextn_predict_layers": 200}, "has no layers"),
    ],
    ids=range(4),
)
def test_settings_that_would_overflow_or_leave_no_model(model, tmp_path, family, changes, cause):
    edit_json((folder := copy_of(model(family, "hf"), tmp_path)) / "config.json", **changes)
    with pytest.raises(MagError, match=cause):
        use(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda bpe: bpe.update(continuing_subword_prefix="long"), "is damaged"),  # Rust panics
        (lambda bpe: bpe.update(unk_token="none", vocab={}, merges=[]), "is damaged"),
        (lambda bpe: bpe["vocab"].update(a=2**16), "a tokenizer of 65,537 tokens"),
    ],
)
def test_a_tokenizer_that_would_fail_in_use_is_refused(model, tmp_path, change, cause):
    path = copy_of(model("llama", "hf"), tmp_path) / "tokenizer.json"
    change(bpe := json.loads(path.read_text())["model"])
    edit_json(path, model=bpe)
    with pytest.raises(MagError, match=cause):
        use(path.parent)


def test_end_tokens_that_are_no_valid_text_do_no_harm(model, tmp_path):
    folder = copy_of(model("llama", "hf"), tmp_path)
    edit_json(folder / "tokenizer_config.json", bos_token="\ud800")
    edit_json(folder / "config.json", bos_token_id=200)  # half of a character
    use(folder)
    assert open_checkpoint(folder).tokenizer.bos_id == 200


def test_a_very_long_token_does_no_harm(model, tmp_path):
    path = copy_of(model("llama", "hf"), tmp_path) / "tokenizer.json"
    bpe = json.loads(path.read_text())["model"]
    bpe["vocab"]["~" * 2000] = bpe["vocab"].pop("|")
    edit_json(path, model=bpe)
    use(path.parent)
