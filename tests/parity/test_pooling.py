"""Embedding models and rerankers against sentence-transformers and transformers."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from mag import LLM
from mag.formats import open_checkpoint
from mag.kernels.ir.ops.packed_inputs import packed
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row
from mag.models import trace
from tests.support.backends import VULKAN, opened
from tests.support.models import edit_json, real_model
from tests.support.pooling import TEXTS, encoder_gguf, qwen3_gguf, tiny_encoder, tiny_qwen3

exactly = partial(LLM, device="cpu", quantize="none", disk="off")
QUERY = "the cat, the cache"
TANH, GELU = "torch.nn.modules.activation.Tanh", "torch.nn.modules.activation.GELU"
EMBEDDERS = {
    "mean": {},
    "cls": {"pooling": "cls_token", "normalise": False},
    "dense": {"dense": [(32, TANH), (96, GELU), (24, "torch.nn.modules.linear.Identity")]},
    "xlm-roberta": {"kind": "xlm-roberta"},
}
REAL_TEXTS = [
    *TEXTS,
    "",
    "Wie spät ist es?",
    "现在几点了",
    "The engine evicts cached prefixes. " * 150,
]


def embedded(path, texts=TEXTS, **fields):
    with exactly(path) as llm:
        return llm.embed(texts, **fields)


def logits_of(llm, query=QUERY, texts=TEXTS, **fields):
    ranked = llm.rerank(query, texts, **fields)
    assert [each.score for each in ranked] == sorted((each.score for each in ranked), reverse=True)
    scores = np.array([each.score for each in sorted(ranked, key=lambda each: each.index)])
    return np.log(scores / (1 - scores))


def judged(path, query=QUERY, texts=TEXTS):
    pairs = [(query, text) for text in texts]
    return CrossEncoder(str(path), device="cpu").predict(pairs, activation_fn=lambda x: x)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-4 * np.abs(want).max())


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_encoder_embeds_as_its_modules_say(tmp_path, name):
    path = tiny_encoder(tmp_path / "m", longest_input=40, **EMBEDDERS[name])
    want = SentenceTransformer(str(path), device="cpu").encode(TEXTS)
    assert_close(embedded(path, truncate=True), want)


@pytest.mark.parametrize("kind", ["BertTokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("key", ["do_lower_case", "strip_accents", "tokenize_chinese_chars"])
def test_a_tokenizers_two_files_may_disagree(tmp_path, key, kind):
    path, texts = tiny_encoder(tmp_path / "m"), [*TEXTS, "a猫b"]
    settings = {key: False, "tokenizer_class": kind, "pad_token": "[PAD]"}
    edit_json(path / "tokenizer_config.json", **settings)
    assert_close(embedded(path, texts), SentenceTransformer(str(path), device="cpu").encode(texts))


def test_a_model_that_the_library_saves_anew_is_read_alike(tmp_path):
    old = tiny_encoder(tmp_path / "m", longest_input=40, pooling="cls_token", dense=[(32, TANH)])
    peer = SentenceTransformer(str(old), prompts={"q": "page: "}, default_prompt_name="q")
    peer.save(str(tmp_path / "new"), create_model_card=False)
    assert_close(embedded(tmp_path / "new", truncate=True), peer.encode(TEXTS))


@pytest.mark.parametrize(("name", "pooling_type"), [("mean", 1), ("cls", 2), ("xlm-roberta", 1)])
def test_an_encoders_gguf_file_gives_unit_vectors_alike(tmp_path, name, pooling_type):
    path = tiny_encoder(tmp_path / "m", **EMBEDDERS[name])
    want = SentenceTransformer(str(path), device="cpu").encode(TEXTS, normalize_embeddings=True)
    assert_close(embedded(encoder_gguf(path, tmp_path / "m.gguf", pooling_type)), want)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_cross_encoder_scores_and_cuts_pairs_alike(tmp_path, kind):
    path = tiny_encoder(tmp_path / "m", kind, scores=True, longest=48)
    edit_json(path / "tokenizer_config.json", model_max_length=48)
    files = [path] if kind == "bert" else [path, encoder_gguf(path, tmp_path / "m.gguf")]
    for file in files:
        with exactly(file) as llm:
            for query in (QUERY, "a b c d e f g h i j k l m n o p q r s t u v w x y z"):
                assert_close(logits_of(llm, query, truncate=True), judged(path, query))


def test_qwen3_embeds_its_last_token(tmp_path):
    path, texts = tiny_qwen3(tmp_path, "embed"), [*TEXTS, "long " * 150]
    peer = SentenceTransformer(str(path), device="cpu")
    want = peer.encode(texts)
    assert_close(embedded(path, texts), want)
    assert_close(embedded(path, prompt_name="query"), peer.encode(TEXTS, prompt_name="query"))
    assert_close(embedded(qwen3_gguf(path, tmp_path / "m.gguf"), texts), want)


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_scores_yes_against_no_after_its_prompt(tmp_path, tied):
    path = tiny_qwen3(tmp_path, "rerank", tied=tied)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(path),
        AutoModelForCausalLM.from_pretrained(path),
    )
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def wanted(instruction):
        for text in TEXTS:
            prompt = (
                "<|im_start|>system\nJudge whether the Document meets the requirements based on "
                'the Query and the Instruct provided. Note that the answer can only be "yes" or '
                f'"no".<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {QUERY}\n'
                f"<Document>: {text}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
            )
            with torch.no_grad():
                last = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
            yield float(last[yes] - last[no])

    want = [*wanted("Given a web search query, retrieve relevant passages that answer the query")]
    with exactly(path) as llm:
        assert_close(logits_of(llm), want)
        assert_close(logits_of(llm, instruction="Find {it}"), [*wanted("Find {it}")])
    with exactly(qwen3_gguf(path, tmp_path / "m.gguf")) as llm:
        assert_close(logits_of(llm), want)


@pytest.mark.parametrize("model", ["bert", "cross-encoder", "qwen3"])
@pytest.mark.parametrize(
    "where", ["mlx", "interpreter", VULKAN, pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_each_backend_runs_packed_inputs_as_the_reference_runs_each_alone(tmp_path, where, model):
    if model == "qwen3":
        path = tiny_qwen3(tmp_path, "embed")
    else:
        path = tiny_encoder(tmp_path / "m", scores=model != "bert", dense=[(32, TANH)])
    graph = trace(open_checkpoint(path)).graph
    inputs = [packed(range(5, 5 + n), [0] * (n - 1) + [1]) for n in (9, 1, 17)]
    with closing(opened(where)) as backend:
        weights = load_weights(backend, graph)
        executor = Executor(backend, graph, weights, kv="f16", context=64, slots=1)
        for some in (inputs, inputs[::-2]):  # the second finds the first's rows in its padding
            words = [word for each in some for word in each]
            shape = executor.shapes.holding(1, len(words))
            slices = len([*executor.slices([Row(0, words, False)], shape)])
            assert slices == len(executor.ops.slices(shape)) > 4
            got = executor.logits()[0, : len(words)].float().cpu()
            want = torch.cat([ReferenceSession().forward(graph, each) for each in some])
            assert (got - want).norm() < 0.01 * want.norm()
        executor.close()


@pytest.mark.weights
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_embeddings_agree_under_default_settings(name):
    want = SentenceTransformer(str(real_model(name)), device="cpu").encode(REAL_TEXTS)
    with LLM(name, device="cpu", disk="off") as llm:
        got = llm.embed(REAL_TEXTS, truncate=True)
    lengths = np.linalg.norm([got, want], axis=2)
    assert ((got * want).sum(1) / lengths.prod(0)).min() >= 0.999
    np.testing.assert_allclose(*lengths, rtol=0.01)


@pytest.mark.weights
def test_a_real_cross_encoder_agrees():
    path, query = real_model("cross-encoder/ms-marco-MiniLM-L6-v2"), "What does the cache evict?"
    with exactly(path) as llm:
        got = logits_of(llm, query, REAL_TEXTS, truncate=True)
    assert_close(got, judged(path, query, REAL_TEXTS))
