"""Each way in which GGUF files spell a tokenizer is read rightly, or refused."""

import os
from pathlib import Path

import numpy as np
import pytest

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.config import Config
from mag.formats.gguf_header import read_header
from mag.formats.gguf_tokenizer import gguf_tokenizer
from tests.support.convert import write_gguf

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = ["<bos>", "<eos>", "<stop>", *BYTES, "\u2581", "a", "b", "c", "ab", "bc"]
IDS = [float(i) for i in range(len(TOKENS))]
DUMMIES = [-1000.0] * len(TOKENS)
PIECES = {
    "tokens": TOKENS,
    "token_type": [3] * 3 + [6] * 256 + [1] * 6,
    "scores": [*DUMMIES[:-2], -2.0, -1.0],
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MERGES = ["a b", "b c"]  # against the order of the scores
OLLAMA = {"model": "llama", "pre": "gemma4", "merges": MERGES, "scores": IDS}


@pytest.fixture
def tokenizer_of(tmp_path):
    def build(architecture="llama", **settings):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (PIECES | settings).items()}
        metadata["general.architecture"] = architecture
        path = write_gguf(tmp_path / "m.gguf", metadata, [("t", np.zeros(3, np.float32), "F32")])
        return open_checkpoint(path).tokenizer

    return build


@pytest.mark.parametrize(
    ("settings", "pieces"),
    [
        ({"model": "gemma4", "merges": MERGES, "scores": DUMMIES}, "ab c"),
        (OLLAMA, "ab c"),
        (OLLAMA | {"add_bos_token": False}, "ab c"),
        ({"architecture": "gemma4", "model": "llama", "merges": MERGES}, "ab c"),
        ({"model": "llama"}, "\u2581 a bc"),
        ({"model": "llama", "pre": "default", "add_space_prefix": False}, "a bc"),
        ({"model": "llama", "merges": MERGES}, "\u2581 a bc"),
        ({"model": "llama", "merges": MERGES, "scores": IDS}, "\u2581 ab c"),
        ({"model": "llama", "merges": MERGES, "scores": DUMMIES}, "\u2581 ab c"),
    ],
)
def test_merges_are_ranked_by_what_the_converter_knew(tokenizer_of, settings, pieces):
    tokenizer = tokenizer_of(**settings)
    assert [TOKENS[i] for i in tokenizer.encode("abc", special=False)] == pieces.split()
    assert tokenizer.add_bos


def test_gemma_4_ends_at_eos_and_begins_with_bos_whatever_its_file_says(tokenizer_of):
    published = {"model": "gemma4", "merges": MERGES, "add_bos_token": False, "eos_token_id": 2}
    tokenizer = tokenizer_of("gemma4", token_type=[3, 1, 3] + [6] * 256 + [1] * 6, **published)
    assert tokenizer.add_bos and tokenizer.stop_ids == {1, 2} and 1 in tokenizer.control_ids
    assert 1 not in tokenizer.encode("<eos>", special=False)


def test_every_end_token_that_ollama_lists_ends_a_reply(tokenizer_of):
    assert tokenizer_of(**OLLAMA, eos_token_ids=[1, 2, 10**6]).stop_ids == {1, 2}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "llama", "pre": "llama-bpe"}, "'llama-bpe' on a 'llama' tokenizer"),
        ({"model": "llama", "pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"model": "gemma4", "pre": "qwen2", "merges": MERGES}, "pre-tokenizer 'qwen2'"),
        ({"model": "gpt2", "pre": "default", "merges": MERGES}, "pre-tokenizer 'default'"),
        ({"model": "gpt2", "merges": MERGES}, "lacks the setting tokenizer.ggml.pre"),
        ({"model": "llama", "pre": "gemma4"}, "no list tokenizer.ggml.merges"),
        ({"model": "llama", "scores": DUMMIES}, "dummy scores and no merges"),
        ({"model": "llama", "scores": IDS}, "dummy scores and no merges"),
        ({"model": "llama", "remove_extra_whitespaces": True}, "rewrite text"),
        ({"model": "llama", "precompiled_charsmap": [1, 2]}, "rewrite text"),
        ({"model": "llama", "tokens": [t.replace("0x", "") for t in TOKENS]}, "without byte"),
    ],
)
def test_a_tokenizer_that_is_in_doubt_is_refused(tokenizer_of, settings, cause):
    with pytest.raises(MagError, match=cause):
        tokenizer_of(**settings)


@pytest.mark.peer
@pytest.mark.parametrize(
    "name",
    [
        *("gemma-4", "ollama", "gpt-2", "llama-bpe", "llama-spm"),
        *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_real_vocabularies_give_llama_cpps_test_vectors(name):
    if not (folder := os.environ.get("MAG_TEST_LLAMA_VOCABS")):
        pytest.skip("needs MAG_TEST_LLAMA_VOCABS: the folder `models` of llama.cpp's source")
    path = Path(folder, f"ggml-vocab-{name.replace('ollama', 'gemma-4')}.gguf")
    settings = read_header(path).metadata
    if name == "ollama":
        del settings["tokenizer.ggml.add_space_prefix"]
        ids = list(range(len(settings["tokenizer.ggml.tokens"])))
        spelling = {"model": "llama", "pre": "gemma4", "scores": ids}
        settings |= {f"tokenizer.ggml.{key}": value for key, value in spelling.items()}
    tokenizer = gguf_tokenizer(Config(path, settings))
    between = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(between).split(between)
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, special=False) for text in texts] == expected
