"""Files as Ollama's converter writes them, against the same weights in llama.cpp's layout."""

import base64
import struct

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.adapter import open_adapter
from mag.formats.gguf_header import Strings, read_header
from mag.kernels.ir.ops import Linear
from mag.models import trace
from mag.models.drafters import holds_mtp
from mag.models.lora import fit_adapter
from mag.models.vision import NoVisionError, find_encoder
from mag.models.vision.layers import Layers
from tests.support import ollama
from tests.support.adapters import as_gguf, tiny_adapter
from tests.support.convert import convert, write_gguf
from tests.support.logits import reference_logits
from tests.support.models import VOCABULARY, tiny_model
from tests.support.pooling import encoder_gguf, tiny_encoder
from tests.support.vision import picture, tiny_vision_model

TOKENS = list(range(3, 253, 2))  # past the tiny models' windows and original contexts
CHANGED_SINCE = ("qwen3next", "qwen35", "qwen35moe", "gemma4moe", "glm4moelite", "gpt_oss")
CASES = [
    *((family, {}, False) for family in ollama.FAMILIES),
    *((family, {}, True) for family in (*CHANGED_SINCE, "lfm2", "lfm2moe")),
    ("llama", {"head_dim": 64, "attention_bias": True}, False),
    ("ministral3", {"rope_parameters": None, "rope_theta": 50000.0}, False),
    ("nemotron_h_moe", {"moe_latent_size": 32}, False),
]


def both_layouts(tmp_path, family, settings=None, **options):
    folder = tiny_model(tmp_path, family, "hf", settings=settings)
    usual = convert(folder, tmp_path / "llama-cpp.gguf", pre="gpt-2", kind="F32")
    return usual, ollama.convert(folder, tmp_path / "ollama.gguf", **options)


def rewritten(path, edit):
    """The file again, after `edit(metadata, tensors)`. Tensors are (floats or blocks, type)."""
    header = read_header(path)
    metadata = {k: v.read() if isinstance(v, Strings) else v for k, v in header.metadata.items()}
    tensors = {name: (tensor.floats(), "F32") for name, tensor in header.tensors.items()}
    edit(metadata, tensors)
    entries = ((name, *entry) for name, entry in tensors.items())
    return write_gguf(path.with_name(f"edited-{path.name}"), metadata, entries)


@pytest.mark.parametrize(("family", "settings", "early"), CASES)
def test_the_logits_are_those_of_llama_cpps_layout(tmp_path, family, settings, early):
    usual, theirs = both_layouts(tmp_path, family, settings, early=early)
    assert reference_logits(theirs, TOKENS).equal(reference_logits(usual, TOKENS))
    assert trace(open_checkpoint(theirs)).family == trace(open_checkpoint(usual)).family
    assert open_checkpoint(theirs).tokenizer.encode("a~~", special=False) == [97, 256]


def test_the_first_files_of_gpt_oss_have_an_mxfp4_of_their_own(tmp_path):
    def rounded(pack):
        def edit(metadata, tensors):
            stacks = [name for name in tensors if name.endswith("_exps.weight")]
            tensors |= {name: (pack(tensors[name][0]), "MXFP4") for name in stacks}

        return edit

    usual, theirs = both_layouts(tmp_path, "gpt_oss", early=True)
    usual = rewritten(usual, rounded(lambda w: gguf.quantize(w, gguf.GGMLQuantizationType.MXFP4)))
    theirs = rewritten(theirs, rounded(ollama.first_mxfp4))
    content = bytearray(theirs.read_bytes())
    for name in (name for name in read_header(theirs).tensors if name.endswith("_exps.weight")):
        struct.pack_into("<I", content, content.index(name.encode()) + len(name) + 28, 4)
    theirs.write_bytes(content)
    assert reference_logits(theirs, TOKENS).equal(reference_logits(usual, TOKENS))
    assert open_checkpoint(theirs).quant == "MXFP4"
    theirs.write_bytes(content.replace(b"gptoss", b"gptosx"))
    with pytest.raises(MagError, match="of type 4, which is not supported"):
        open_checkpoint(theirs)


@pytest.mark.parametrize("family", ollama.FAMILIES)
def test_adapters_change_the_same_rows_as_in_llama_cpps_layout(tmp_path, family):
    def changes(base, adapter):
        checkpoint = open_checkpoint(base)
        graph = trace(checkpoint).graph
        fitted = fit_adapter(open_adapter(adapter), checkpoint, graph)
        weights = [op.gemms[0].weight for op in graph.ops if isinstance(op, Linear)]
        cpu = torch.device("cpu")
        return [
            (weight.read(0, weight.shape[0], cpu).dequantise().numpy(), own.b() @ own.a())
            for weight in weights
            if (own := fitted.get(weight))
        ]

    usual, theirs = both_layouts(tmp_path, family, early=True)
    folder, modules = tmp_path / f"tiny-{family}", r"[qkvo]_proj|q_b_proj|in_proj\w*|attn\.out_proj"
    peft = tiny_adapter(folder, tmp_path / "adapter", modules=modules)
    for adapter in (peft, as_gguf(folder, peft, tmp_path / "adapter.gguf")):
        expected = changes(usual, adapter)
        assert expected
        np.testing.assert_equal(changes(theirs, adapter), expected)


def setting(key, value):
    def edit(metadata, tensors):
        own = f"{metadata['general.architecture']}.{key}"
        metadata.pop(own) if value is None else metadata.update({own: value})

    return edit


def both_names(metadata, tensors):
    tensors["blk.0.ssm_dt.bias"] = tensors["blk.0.ssm_dt"]


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("llama", setting("rope.freq_base", None), "does not give the base of its RoPE"),
        ("qwen2", setting("rope.freq_base", 0.0), "does not give the base of its RoPE"),
        ("qwen3", setting("rope.scaling.type", "yarn"), "original context of its YaRN"),
        ("ministral3", setting("rope.scaling.factor", None), "the factor and"),
        ("gpt_oss", setting("rope.scaling.original_context_length", 0), "its YaRN"),
        ("qwen3moe", setting("norm_top_k_prob", False), "norm_top_k_prob to false"),
        ("qwen35", setting("ssm.v_head_reordered", None), "order of its DeltaNet's value heads"),
        ("qwen35", setting("ssm.v_head_reordered", False), "v_head_reordered to false"),
        ("qwen3next", setting("ssm.v_head_reordered", True), "v_head_reordered to true"),
        ("qwen35", both_names, "under two names"),
        ("gpt_oss", setting("attention.head_count_kv", 3), "attn_qkv.* cannot be F32 of shape"),
    ],
)
def test_what_the_file_does_not_settle_is_refused(tmp_path, family, edit, cause):
    path = ollama.convert(tiny_model(tmp_path, family, "hf"), tmp_path / "m", early=True, edit=edit)
    with pytest.raises(MagError, match=cause):
        trace(open_checkpoint(path))


def with_mtp(metadata, tensors):
    tensors["mtp.fc.weight"] = tensors["mtp.layers.0.eh_proj.weight"] = np.ones((64, 128), "f4")


def as_omni(metadata, tensors):
    for key in [key for key in metadata if key.startswith("nemotron_h_moe.")]:
        metadata[key.replace("_moe.", "_omni.")] = metadata.pop(key)
    metadata["general.architecture"] = "nemotron_h_omni"
    tensors["a.blk.0.ln1.weight"] = tensors["v.cls_embd"] = np.ones(32, "f4")


@pytest.mark.parametrize(
    ("family", "edit"),
    [("qwen35", with_mtp), ("nemotron_h_moe", with_mtp), ("nemotron_h_moe", as_omni)],
)
def test_further_models_in_the_file_are_left_out(tmp_path, family, edit):
    usual, theirs = both_layouts(tmp_path, family, early=True, edit=edit)
    assert not holds_mtp(open_checkpoint(theirs))
    assert reference_logits(theirs, TOKENS).equal(reference_logits(usual, TOKENS))


@pytest.mark.parametrize(
    ("family", "pre"),
    [
        *(("gpt_oss", "gpt-4o"), ("ministral3", "tekken"), ("nemotron_h", "pixtral")),
        *(("lfm2", "lfm2"), ("qwen3next", "qwen2")),
    ],
)
def test_a_pre_tokenizer_that_the_converter_did_not_know_is_the_familys(tmp_path, family, pre):
    def pieces(path):
        text = "camelCase isn't 123456 cafe\u0301s//\n"
        return open_checkpoint(path).tokenizer.backend.pre_tokenizer.pre_tokenize_str(text)

    folder = tiny_model(tmp_path, family, "hf", settings={"vocab_size": VOCABULARY + 2})
    theirs = ollama.convert(folder, tmp_path / "ollama.gguf")
    assert pieces(theirs) == pieces(convert(folder, tmp_path / "usual.gguf", pre=pre))
    assert "[PAD0]" not in open_checkpoint(theirs).tokenizer.special


def test_llama_3_is_known_by_its_vocabulary_and_an_unknown_one_is_refused(tmp_path):
    def unnamed(metadata, tensors):
        metadata["tokenizer.ggml.pre"] = "default"

    def like_llama_3(metadata, tensors):
        del metadata["tokenizer.ggml.pre"]
        more = [f"<|reserved_{n}|>" for n in range(VOCABULARY, 128256)]
        metadata["tokenizer.ggml.tokens"] += more
        metadata["tokenizer.ggml.tokens"][128009] = "<|eot_id|>"
        metadata["tokenizer.ggml.token_type"] += [1] * len(more)

    folder = tiny_model(tmp_path, "llama", "hf")
    known = open_checkpoint(ollama.convert(folder, tmp_path / "a", edit=like_llama_3)).tokenizer
    assert [piece for piece, _ in known.backend.pre_tokenizer.pre_tokenize_str("1234")] == [
        "123",
        "4",
    ]
    with pytest.raises(MagError, match="pre-tokenizer 'default'"):
        open_checkpoint(ollama.convert(folder, tmp_path / "b", edit=unnamed)).tokenizer.decode([])


def test_an_embedding_model_is_normalised_only_if_its_file_says_so(tmp_path):
    path = encoder_gguf(tiny_encoder(tmp_path / "bert"), tmp_path / "m.gguf")
    assert trace(open_checkpoint(path)).pooling.normalised
    plain = rewritten(path, setting("normalize_embeddings", False))
    assert not trace(open_checkpoint(plain)).pooling.normalised


def test_a_table_of_characters_may_be_spelt_in_base64(tmp_path):
    def with_table(value):
        return lambda metadata, _: metadata.update({"tokenizer.ggml.precompiled_charsmap": value})

    trie = np.zeros(256, "<u4")  # one rule, from "A" to "a"
    trie[0], trie[1 ^ 65], trie[1 ^ 65 ^ 2] = 1 << 10, 2 << 10 | 1 << 8 | 65, 1 << 31
    table = struct.pack("<I", trie.nbytes) + trie.tobytes() + b"a\0"
    path = encoder_gguf(tiny_encoder(tmp_path / "xlm", "xlm-roberta"), tmp_path / "m.gguf")
    expected = Tokenizer.from_file(str(tmp_path / "xlm/tokenizer.json")).encode(
        "cat", add_special_tokens=False
    )
    spelt = rewritten(path, with_table(list(base64.b64encode(table).decode())))
    assert open_checkpoint(spelt).tokenizer.encode("cAt", special=False) == expected.ids
    with pytest.raises(MagError, match="is not base64"):
        open_checkpoint(rewritten(path, with_table(["A"]))).tokenizer.decode([])


def embeddings(path):
    checkpoint = open_checkpoint(path)
    encoder = find_encoder(checkpoint, trace(checkpoint).graph)
    layers = Layers(encoder.tower, torch.device("cpu"))
    list(layers.load())
    steps = encoder.encode(layers, encoder.resized(picture()))
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


@pytest.mark.parametrize(
    ("name", "early"),
    [("qwen35", True), ("gemma4", False), ("gemma4moe", False), ("gemma4moe", True)],
)
def test_the_encoder_in_the_models_file_sees_as_its_mmproj_file_does(tmp_path, name, early):
    folder, usual = tiny_vision_model(tmp_path, name)
    theirs = ollama.convert(folder, tmp_path / "ollama.gguf", early=early)
    assert reference_logits(theirs, TOKENS).equal(reference_logits(usual, TOKENS))
    assert embeddings(theirs).equal(embeddings(usual))


def test_a_projector_layer_is_the_models_encoder(tmp_path):
    _, usual = tiny_vision_model(tmp_path, "qwen35")
    mmproj, store = usual.with_name("mmproj-F32.gguf"), tmp_path / "store"
    assert embeddings(ollama.keep(store, "a:1", usual, projector=mmproj)).equal(embeddings(usual))
    other = rewritten(mmproj, setting("vision.projection_dim", 32))
    for layers, cause in (
        ({}, r"reads only text$"),
        ({"projector": other}, "b:1 comes with a projector of another kind or width"),
        ({"projector": mmproj.read_bytes()[:99]}, "b:1 is damaged"),
    ):
        with pytest.raises(NoVisionError, match=cause):
            embeddings(ollama.keep(store, "b:1", usual, **layers))
