from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.tokenizer import Tokenizer
from mag.system.memory import trim_heap
from tests.support.models import CHATML, CONTROL, USER_DEFINED, VOCABULARY, edit_json, tiny_model


@pytest.fixture(scope="module", params=["gguf", "hf"])
def tokenizer(request, tmp_path_factory):
    path = tiny_model(tmp_path_factory.mktemp("model"), format=request.param)
    return open_checkpoint(path).tokenizer


def test_it_knows_its_special_tokens(tokenizer):
    ids = tokenizer.special
    assert ids.keys() == {*CONTROL, *USER_DEFINED}
    assert tokenizer.control_ids == {ids[token] for token in CONTROL}
    assert tokenizer.eos_id == ids["<|im_end|>"]
    assert tokenizer.stop_ids == {ids["<|im_end|>"], ids["<|endoftext|>"]}
    assert (tokenizer.vocab_size, tokenizer.add_bos) == (VOCABULARY, False)
    assert tokenizer.chat_template == CHATML


@pytest.mark.parametrize("token", CONTROL + USER_DEFINED)
def test_special_tokens_are_matched_only_on_request(tokenizer, token):
    assert tokenizer.encode(f"a{token}b", special=True) == [97, tokenizer.special[token], 98]
    assert tokenizer.encode(f"a{token}b", special=False) == list(f"a{token}b".encode())


@given(text=st.lists(st.text() | st.sampled_from(CONTROL)).map("".join), special=st.booleans())
def test_text_survives_a_round_trip(tokenizer, text, special):
    assert tokenizer.decode(tokenizer.encode(text, special=special)) == text


def test_a_token_is_its_bytes(tokenizer):
    assert b"".join(map(tokenizer.token_bytes, range(256))) == bytes(range(256))
    assert tokenizer.token_bytes(VOCABULARY) == tokenizer.token_bytes(-1) == b""


def test_half_a_surrogate_pair_is_replaced(tokenizer):
    assert tokenizer.decode(tokenizer.encode("a\ud83d", special=False)) == "a\ufffd"


def test_merges_cannot_reach_a_control_token():
    model = tokenizers.models.BPE({"<": 0, ">": 1, "<>": 2}, [("<", ">")])
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(["<>"])
    assert Tokenizer(backend, byte_level=True).encode("<>", special=False) == [0, 1]


@pytest.mark.parametrize(
    ("control", "plain", "stops"),
    [
        (["<eos>", "<turn|>", "<|turn>"], ["<|tool_response>", "</s>"], {0, 1, 3}),  # Gemma 4
        (["<s>", "</s>", "<|im_end|>"], ["<think>"], {1, 2}),  # Nemotron
    ],
)
def test_stop_tokens_are_known_by_their_text(control, plain, stops):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.add_special_tokens(control)
    backend.add_tokens(plain)
    assert Tokenizer(backend, byte_level=False).stop_ids == stops


def test_suppressed_tokens_come_from_either_format(tmp_path):
    listed = [7, 260, VOCABULARY, -1]
    folder = tiny_model(tmp_path, format="hf")
    edit_json(folder / "generation_config.json", suppress_tokens=listed)
    metadata = {"tokenizer.ggml.suppress_tokens": listed}
    for path in (folder, tiny_model(tmp_path, edit=lambda data, _: data.update(metadata))):
        assert open_checkpoint(path).tokenizer.suppressed_ids == {7, 260}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "novel", "pre-tokenizer 'novel'"),
        ("model", "bert", "'bert', which is not supported"),
        ("merges", ["no such"], "merge 'no such'"),
        ("token_type", [1], "token_type does not have a number for each token"),
    ],
)
def test_a_tokenizer_that_would_go_wrong_is_refused(tmp_path, key, value, cause):
    path = tiny_model(tmp_path, edit=lambda data, _: data.update({f"tokenizer.ggml.{key}": value}))
    with pytest.raises(MagError, match=cause):
        open_checkpoint(path).tokenizer.decode([])


def test_text_after_a_special_token_is_cut_as_in_the_whole_text():
    model = tokenizers.models.BPE({"\u2581": 0, "a": 1, "\u2581a": 2}, [("\u2581", "a")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>"])
    encode = Tokenizer(backend, byte_level=False).encode
    parts = [*encode("a", special=False), 3, *encode("a", special=False, follows=True)]
    assert parts == encode("a<s>a", special=True) == [2, 3, 1]


def test_threads_keep_nothing_of_what_they_have_encoded(tokenizer):
    """The library's cache of words would take 70 MiB of each."""
    texts = [
        " ".join(f"{'x' * 200}{i:b}" for i in range(at, at + 100)) for at in range(0, 9000, 100)
    ]
    texts = [text.replace("0", "a").replace("1", "b") for text in texts]

    def resident():
        trim_heap()
        return psutil.Process().memory_info().rss

    with ThreadPoolExecutor(1) as thread:
        before = resident()
        counts = list(thread.map(lambda text: len(tokenizer.encode(text, special=False)), texts))
        assert min(counts) > 20_000 and resident() - before < 20 << 20
