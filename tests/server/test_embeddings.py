"""`/v1/embeddings` and `/v1/rerank`, on the real engine beside a chat model."""

import threading
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import openai
import pytest

from mag import LLM, MagError
from mag.engine import Engine, EngineOptions
from mag.engine.pooling.runner import PoolingRunner
from mag.library import LocalModel
from tests.support.engines import until
from tests.support.models import tiny_model
from tests.support.pooling import TEXTS, WIDTH, tiny_encoder
from tests.support.serving import HELLO, ROUTES, Served

LONG = "cat " * 200


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "embedder": tiny_encoder(folder / "embedder"),
        "chat": tiny_model(folder),
        "reranker": tiny_encoder(folder / "reranker", scores=True),
    }


@contextmanager
def serving(paths):
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(EngineOptions("cpu", tune=False, disk=0)))
        for name, path in paths.items():
            engine.add_model(LocalModel(name, path))
        yield Served.start(engine, stack)


@pytest.fixture(scope="module")
def server(paths):
    with serving(paths) as server:
        yield server


def vectors(server, given, model="embedder", **fields):
    reply = server.openai.embeddings.create(model=model, input=given, **fields)
    assert [each.index for each in reply.data] == [*range(len(reply.data))]
    return np.array([each.embedding for each in reply.data], np.float32)


def refusal(server, path, status=400, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def test_the_official_client_gets_the_same_vectors_in_every_form(server, paths):
    want = vectors(server, TEXTS)  # in base64
    assert want.shape == (len(TEXTS), WIDTH)
    np.testing.assert_allclose(np.linalg.norm(want, axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(vectors(server, TEXTS, encoding_format="float"), want)
    np.testing.assert_allclose(vectors(server, TEXTS[0], user="me"), want[:1], atol=1e-6)
    tokens = [server.engine.model("embedder").tokenizer.backend.encode(t).ids for t in TEXTS]
    np.testing.assert_array_equal(vectors(server, tokens), want)
    np.testing.assert_allclose(vectors(server, tokens[0]), want[:1], atol=1e-6)
    reply = server.openai.embeddings.create(model="text-embedding-3-small", input=TEXTS)
    assert (reply.model, reply.usage.total_tokens) == ("embedder", sum(map(len, tokens)))
    with LLM(paths["embedder"], device="cpu", disk="off") as llm:
        np.testing.assert_array_equal(llm.embed(TEXTS), want)


def test_fewer_dimensions_are_normalised_again(server):
    first = vectors(server, TEXTS)[:, :8]
    want = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(server, TEXTS, dimensions=8), want, atol=1e-6)


def test_a_long_input_is_refused_unless_it_may_be_cut(server):
    with pytest.raises(openai.BadRequestError, match=r"input 1 is too long.* 128 tokens"):
        vectors(server, ["x", LONG])
    for cut, kept in (("truncate", True), 126), (("truncate_prompt_tokens", 10), 8):
        got = vectors(server, LONG, extra_body=dict([cut]))
        np.testing.assert_array_equal(got, vectors(server, "cat " * kept))
    asked = {"query": "the cat", "documents": ["x", LONG]}
    assert "document 1 is too long" in refusal(server, "/v1/rerank", **asked)
    for cut, tokens in (("truncate_prompt_tokens", -1), 128), (("max_tokens_per_doc", 5), 10):
        usage = server.http.post("/v1/rerank", json=asked | dict([cut])).json()["usage"]
        assert usage["total_tokens"] == 6 + tokens


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "1 to 2048 inputs"),
        ({"input": ["x"] * 2049}, "1 to 2048 inputs"),
        ({"input": ["x", [1]]}, "input: give"),
        ({"input": {"text": "x"}}, "input: give"),
        ({"input": [[]]}, "token ids from 0"),
        ({"input": [5, 10**9]}, "token ids from 0"),
        ({"input": [[5], [-1]]}, "input 1 must be token ids"),
        ({"input": [[5.5]]}, "token ids from 0"),
        ({"dimensions": 0}, "1 to 64"),
        ({"dimensions": 65}, "1 to 64"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate": "END"}, "truncate"),
        ({"truncate_prompt_tokens": 0}, "no room"),
        ({"prompt_name": "query"}, "no prompt 'query'"),
        ({"model": "chat"}, "chat is a chat model"),
        ({"model": "reranker"}, "reranker is a reranker"),
    ],
)
def test_a_bad_embedding_request_says_why(server, fields, said):
    assert said in refusal(server, "/v1/embeddings", **{"input": "x"} | fields)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "1 to 2048 documents"),
        ({"documents": ["x", {"image": "y"}]}, "documents.1"),
        ({"top_n": -1}, "top_n"),
        ({"instruction": "Judge"}, "takes no instruction"),
        ({"model": "embedder"}, "/v1/embeddings"),
    ],
)
def test_a_bad_rerank_request_says_why(server, fields, said):
    assert said in refusal(server, "/v1/rerank", **{"query": "x", "documents": ["y"]} | fields)


def test_documents_come_back_by_relevance(server, paths):
    asked = {"model": "rerank-v3.5", "query": "the cat", "documents": TEXTS}
    results = server.http.post("/v1/rerank", json=asked).json()["results"]
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(set(scores), reverse=True) and 0 < scores[-1] < scores[0] < 1
    assert [each["document"]["text"] for each in results] == [TEXTS[r["index"]] for r in results]
    asked |= {"documents": [{"text": t} for t in TEXTS], "top_n": 2, "return_documents": False}
    best = server.http.post("/v2/rerank", json=asked).json()["results"]
    assert best == [{key: r[key] for key in ("index", "relevance_score")} for r in results[:2]]
    with LLM(paths["reranker"], device="cpu", disk="off") as llm:
        assert [each.score for each in llm.rerank("the cat", TEXTS, top_n=3)] == scores[:3]
        for call in (lambda: llm.chat(HELLO), lambda: llm.embed(["x"])):
            with pytest.raises(MagError, match="is a reranker"):
                call()


def test_the_chat_model_is_the_default_though_it_was_not_added_last(server):
    reply = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2})
    assert reply.json()["model"] == "chat"


@pytest.mark.parametrize("path", ROUTES)
def test_a_foreign_name_still_means_the_one_chat_model(server, path):
    body = ROUTES[path] | {"max_tokens": 2, "max_output_tokens": 2}
    assert server.http.post(path, json=body | {"model": "gpt-5"}).json()["model"] == "chat"
    assert "is an embedding model" in refusal(server, path, **body, model="embedder")


def test_a_foreign_name_needs_exactly_one_model_for_the_task(paths, tmp_path):
    with serving({"one": paths["embedder"], "two": tiny_encoder(tmp_path / "two")}) as server:
        assert "one" in refusal(server, "/v1/embeddings", 404, model="ada-002", input="x")
        assert "no reranker" in refusal(server, "/v1/rerank", query="x", documents=["y"])
        assert "no chat model" in refusal(server, "/v1/chat/completions", messages=HELLO)


def test_a_client_that_hangs_up_ends_its_work(server, monkeypatch):
    reached, before = threading.Event(), server.engine.snapshot.totals.requests
    monkeypatch.setattr(PoolingRunner, "step", lambda *_: reached.set())  # it never gets done
    server.engine.load("embedder")
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/embeddings", json={"input": TEXTS}, timeout=0.5)
    until(lambda: reached.is_set() and server.engine.snapshot.totals.requests == before + 1)


def test_a_text_that_gives_few_tokens_is_still_refused_for_its_length(server):
    most = " " * 2**20
    for path, body in (
        ("/v1/embeddings", {"input": most + " "}),
        ("/v1/embeddings", {"input": [most] * 17, "truncate": True}),
        ("/v1/rerank", {"query": most + " ", "documents": ["a"]}),
        ("/v1/rerank", {"query": "a", "documents": [most + " "]}),
    ):
        assert "1,048,576 characters" in refusal(server, path, **body)
