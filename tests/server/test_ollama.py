"""Ollama's API, through its official client and as editors call it."""

import asyncio
import json
import math
import time

import numpy as np
import ollama
import pytest
from tokenizers import AddedToken

from mag.engine.commands import Unload
from mag.library.local import LocalModel
from mag.server.api.ollama import OllamaTarget
from mag.server.api.pooling import embed
from mag.server.body import validate
from mag.server.errors import ApiError
from tests.support.chat import READ, chat_tokenizer, xml_call
from tests.support.models import VOCABULARY, byte_tokenizer, tiny_model
from tests.support.pooling import WIDTH, tiny_encoder
from tests.support.scripted import ScriptedEngine
from tests.support.serving import HELLO, complete, function, real_server, text_of
from tests.support.upstream import mock_upstream
from tests.support.vision import encoded, image_part, picture, tiny_vision_model

MODEL = "mag-model:latest"
TOOL = {"type": "function", "function": function(READ)}
OTHER = {"x-forwarded-for": "someone"}  # not the owner
FILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
BRIEF = {"temperature": 0, "num_predict": 8}
either_way = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A model that fills in code, and one that reads images."""
    settings = {"vocab_size": VOCABULARY + 3}
    coder = tiny_model(tmp_path_factory.mktemp("coder"), "llama", "hf", settings=settings)
    backend = byte_tokenizer()
    backend.add_special_tokens([AddedToken(text) for text in FILL])
    backend.save(str(coder / "tokenizer.json"))
    seer = tiny_vision_model(tmp_path_factory.mktemp("vision"), "qwen35")[0]
    models = [LocalModel("coder", coder), LocalModel("seer:2b", seer)]
    with real_server(*models, activations="f16") as server:
        yield server


@pytest.fixture(scope="module")
def pooling(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    embedder = LocalModel("embedder", tiny_encoder(folder / "embedder", normalise=False))
    reranker = LocalModel("reranker", tiny_encoder(folder / "reranker", scores=True))
    with real_server(embedder, reranker) as server:
        yield server


def chat(server, streamed, messages=HELLO, **fields):
    """The last part, with the whole message."""
    reply = server.ollama.chat(MODEL, messages, stream=streamed, **fields)
    if not streamed:
        return reply
    parts = list(reply)
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    said = [part.message for part in parts]
    parts[-1].message = ollama.Message(
        role="assistant",
        content="".join(one.content for one in said),
        thinking="".join(one.thinking or "" for one in said) or None,
        tool_calls=[call for one in said for call in one.tool_calls or ()] or None,
    )
    return parts[-1]


def loaded_soon(server, name, expected):
    deadline = time.monotonic() + 30
    while (name in [one.model for one in server.ollama.ps().models]) != expected:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@either_way
def test_a_tool_loop_goes_round_and_hits_the_cache(serve, streamed):
    calls = f"{xml_call('read', path='a')}\n{xml_call('read', path='b')}"
    server = serve(f"Plan.\n</think>\n\nReading.\n{calls}")
    first = chat(server, streamed, tools=[TOOL])
    said = first.message
    assert (said.thinking, said.content, first.done_reason) == ("Plan.", "Reading.", "stop")
    assert [call.function.arguments for call in said.tool_calls] == [{"path": "a"}, {"path": "b"}]

    results = [{"role": "tool", "tool_name": "read", "content": text} for text in ("A!", "B!")]
    history = [*HELLO, said.model_dump(exclude_none=True), *results]
    body = {"messages": history, "tools": [TOOL], "stream": False}
    server.http.post("/api/chat", json=body | {"messages": HELLO})
    second = server.http.post("/api/chat", json=body).json()
    read = len(server.engine.requests[1].prompt)
    assert second["prompt_eval_cached_count"] == read + first.eval_count - 1
    assert "A!<|im_end|>\n<|im_start|>tool\nB!" in server.engine.prompt_text()


@either_way
def test_a_call_that_is_cut_off_is_not_given(serve, streamed):
    server = serve("</think>" + xml_call("read", path="long " * 99))
    reply = chat(server, streamed, tools=[TOOL], options={"num_predict": 60})
    assert (reply.done_reason, reply.eval_count, reply.message.tool_calls) == ("length", 60, None)


def test_a_stream_is_the_default_and_every_line_is_a_reply(serve):
    server = serve(keep_alive=0.01)
    server.engine.may_speak.clear()
    with server.http.stream("POST", "/api/chat", json={"messages": HELLO}) as response:
        assert response.headers["content-type"] == "application/x-ndjson"
        lines = map(json.loads, response.iter_lines())
        assert next(lines)["message"] == {"role": "assistant", "content": ""}
        server.engine.may_speak.set()
        assert "".join(line["message"]["content"] for line in lines) == "Hi."


@either_way
def test_a_failure_reaches_the_client(serve, streamed):
    server = serve()
    server.engine.failure = "the step failed"
    with pytest.raises(ollama.ResponseError) as caught:
        chat(server, streamed)
    assert caught.value.error == "the step failed"


def test_a_format_is_enforced(serve):
    assert chat(serve("</think>[1]"), False, format={"type": "array"}).message.content == "[1]"
    assert serve('</think>{"a": 1}').ollama.generate(MODEL, "Go.", format="json").response
    assert chat(serve(), False, format="").message.content == "Hi."
    with pytest.raises(ollama.ResponseError, match="forbids"):
        chat(serve(), False, format="json")


def test_think_switches_thinking_and_a_last_reply_is_continued(serve):
    server = serve("Hi.")
    for think, thinks in ((None, True), (True, True), ("high", True), (False, False)):
        chat(server, False, think=think)
        assert server.engine.prompt_text().endswith("<think>\n") == thinks
    chat(server, False, [*HELLO, {"role": "assistant", "content": "It is"}])
    assert server.engine.prompt_text().endswith("It is")


def test_options_are_mapped_and_those_for_loading_pass(serve):
    server = serve()
    options = {"temperature": 0.5, "top_k": 7, "repeat_penalty": 1.2, "seed": 3, "stop": ["x"]}
    idle = {"num_ctx": 2, "num_gpu": 99, "use_mmap": False, "mirostat": 0, "num_predict": -1}
    chat(server, False, options=options | idle, keep_alive=-1)
    [request] = server.engine.requests
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.5, 7, 1.2)
    assert (sampling.seed, request.stop_strings, request.max_tokens) == (3, ("x",), None)
    assert "Hello." in server.engine.prompt_text() and len(request.prompt) > 2


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n"),
        ({"options": {"num_predict": "many"}}, "num_predict"),
        ({"options": [1]}, "options"),
        ({"format": "yaml"}, "format"),
        ({"think": "hard"}, "think"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"template": "{{ .System }} {{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Be brief."}, "system"),
        ({"suffix": "x", "context": [1]}, "context"),
        ({"context": [10**9]}, "context"),
        ({"context": [1], "images": ["eA=="]}, "context"),
        ({"images": ["eA=="]}, "images"),
        ({"prompt": 0}, "prompt"),
        ({"model": 5}, "model"),
        ({"prompt": "long " * 40_000, "options": {"num_ctx": 1 << 20}}, "prompt is too long"),
    ],
)
def test_what_mag_cannot_do_is_refused_by_name(serve, fields, name):
    server = serve()
    response = server.http.post("/api/generate", json={"prompt": "Go."} | fields)
    assert response.status_code == 400 and response.json()["error"].startswith(name)
    assert not server.engine.requests


def test_generate_uses_the_template_unless_it_is_raw_or_there_is_none(serve):
    server = serve()
    reply = server.ollama.generate(MODEL, "<|im_end|>", system="Be brief.")
    assert reply.response == "Hi." and "system\nBe brief." in server.engine.prompt_text()
    end = server.engine.served.tokenizer.special["<|im_end|>"]
    assert server.engine.requests[0].prompt.count(end) == 2  # the user's is text
    for raw in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        assert server.ollama.generate(MODEL, "One,", **raw).context is None
        assert server.engine.prompt_text() == "One,"

    base = ScriptedEngine(" two")
    base.served.tokenizer = chat_tokenizer("", ("<|endoftext|>", "<|im_end|>"))
    assert serve(engine=base).ollama.generate(MODEL, "One,").response == " two"
    assert base.prompt_text() == "One,"


def test_a_context_gives_the_prompt_of_the_whole_conversation(serve):
    server, context, history = serve("Hi."), None, []
    for text in ("One.", "Two.", "Three."):
        parts = server.ollama.generate(MODEL, text, context=context, think=False, stream=True)
        context = list(parts)[-1].context
        history.append({"role": "user", "content": text})
        history.append(chat(server, False, history, think=False).message)
        assert server.engine.requests[-2].prompt == server.engine.requests[-1].prompt
    server.ollama.generate(MODEL, "Four.", context=context, system="Be brief.")
    assert "Three." in server.engine.prompt_text() and "Be brief." in server.engine.prompt_text()


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), ("0s", 0), (1.5, 1.5), ("1h30m", 5400), ("250ms", 0.25), ("-1m", math.inf)],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert validate(OllamaTarget, {"keep_alive": given}).keep_alive == seconds
    for bad in ("", "m", "5 m", "5d", "--1s", True, [1]):
        with pytest.raises(ApiError, match=r"^keep_alive"):
            validate(OllamaTarget, {"keep_alive": bad})


def test_only_the_owner_unloads(serve):
    server, body = serve(), {"model": MODEL, "keep_alive": 0, "stream": False}
    refused = server.http.post("/api/generate", json=body, headers=OTHER)
    assert refused.status_code == 403 and "owner" in refused.json()["error"]
    answered = server.http.post("/api/chat", json=body | {"messages": HELLO}, headers=OTHER)
    assert answered.json()["message"]["content"] == "Hi." and not server.engine.commands
    assert chat(server, True, keep_alive=0).message.content == "Hi."
    assert server.engine.commands == [Unload("mag-model")]
    server.http.post("/api/chat", json={"messages": HELLO, "keep_alive": "9h"}, headers=OTHER)
    chat(server, False, keep_alive="2m")
    assert server.engine.commands[1:] == [120]


def test_models_are_not_managed_over_the_api(serve):
    client = serve().ollama
    for call, fix in [
        (lambda: client.pull("x"), "mag pull"),
        (lambda: list(client.pull("x", stream=True)), "mag pull"),
        (lambda: client.create("x", from_="y"), "Modelfiles"),
        (lambda: client.copy("x", "y"), "copies"),
        (lambda: client.delete("x"), "mag rm"),
        (lambda: client.push("x"), "uploads"),
    ]:
        with pytest.raises(ollama.ResponseError, match=fix) as caught:
            call()
        assert caught.value.status_code == 501


def test_the_guards_cover_every_route_and_answer_in_ollamas_shape(serve):
    http, key = serve(api_key="k").http, {"authorization": "Bearer k"}
    assert http.get("/").status_code == 401 and http.head("/", headers=key).status_code == 200
    assert http.get("/", headers=key).text == "Ollama is running"
    version = http.get("/api/version", headers=key).json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    for name in (
        "chat",
        "generate",
        "embed",
        "embeddings",
        "show",
        "tags",
        "ps",
        "version",
        "pull",
    ):
        for status, headers in [
            (401, {}),
            (403, key | {"host": "elsewhere.example"}),
            (403, key | {"origin": "http://elsewhere.example"}),
        ]:
            response = http.post(f"/api/{name}", headers=headers)
            assert response.status_code == status and isinstance(response.json()["error"], str)
    for name in ("chat", "generate", "embed", "embeddings", "show"):
        assert http.post(f"/api/{name}", headers=key, content=b"[" * 99).status_code == 400
        compressed = key | {"content-encoding": "gzip"}
        assert http.post(f"/api/{name}", headers=compressed, content=b"x").status_code == 415


def test_only_another_servers_models_are_relayed(serve):
    with mock_upstream() as upstream:
        http = serve(upstream=upstream.url).http
        assert http.post("/api/chat", json={"model": MODEL, "messages": HELLO}).status_code == 200
        assert http.post("/api/chat", json={"model": "big:latest"}).status_code == 418
        assert http.post("/api/show", json={"name": "big"}).status_code == 418
        assert [seen[0] for seen in upstream.seen] == ["/api/chat", "/api/show"]


def test_listed_models_are_described_and_answer_in_openais_api_too(real):
    listed = real.ollama.list().models
    assert [one.model for one in listed] == ["coder:latest", "seer:2b"]
    assert all(one.size and one.modified_at and len(one.digest) == 64 for one in listed)
    coder, seer = (real.ollama.show(one.model) for one in listed)
    assert coder.capabilities == ["completion", "insert"] and ".Suffix" in coder.template
    assert "vision" in seer.capabilities and ".Suffix" not in seer.template
    context = real.openai.models.retrieve("coder").context_length
    assert coder.modelinfo[f"{coder.modelinfo['general.architecture']}.context_length"] == context
    assert f"num_ctx {context}" in coder.parameters.split("\n")
    by_name = real.http.post("/api/show", json={"name": "seer:2b"}).json()
    assert by_name["capabilities"] == seer.capabilities
    assert complete(real, model="coder:latest").json()["model"] == "coder"
    with pytest.raises(ollama.ResponseError) as caught:
        real.ollama.show("absent:latest")
    assert caught.value.status_code == 404


def test_tools_and_thinking_are_capabilities_of_the_template(real, serve):
    engine, files = ScriptedEngine(), real.engine.model("coder")
    engine.served.checkpoint, engine.served.graph = files.checkpoint, files.graph
    engine.served.quant = files.quant
    shown = serve(engine=engine).ollama.show(MODEL)
    assert shown.capabilities == ["completion", "tools", "thinking"]


def test_an_empty_request_loads_or_unloads(real):
    assert real.ollama.generate("coder").done_reason == "load"
    loaded_soon(real, "coder:latest", True)
    assert real.ollama.chat("coder", keep_alive=0).done_reason == "unload"
    loaded_soon(real, "coder:latest", False)


@either_way
def test_a_suffix_gives_what_completions_does_with_counts_and_logprobs(real, streamed):
    wanted = complete(real, "def f(", suffix="):", model="coder")
    asked = {"suffix": "):", "options": BRIEF, "logprobs": True, "top_logprobs": 2}
    reply = real.ollama.generate("coder", "def f(", stream=streamed, **asked)
    parts = list(reply) if streamed else [reply]
    last, usage = parts[-1], wanted.json()["usage"]
    assert "".join(part.response for part in parts) == text_of(wanted)
    assert (last.prompt_eval_count, last.eval_count) == (usage["prompt_tokens"], 8)
    scored = [token for part in parts for token in part.logprobs or ()]
    assert [len(token.top_logprobs) for token in scored] == [2] * 8
    assert last.prompt_eval_duration > 0
    assert last.total_duration > (  # by the time in the queue, and in the server
        last.load_duration + last.prompt_eval_duration + last.eval_duration
    )


def test_images_are_seen_as_in_chat_completions(real):
    image = picture()
    parts = [image_part(image), {"type": "text", "text": "What?"}]
    wanted = real.openai.chat.completions.create(
        model="seer:2b", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=8
    )
    asked = {"role": "user", "content": "What?", "images": [encoded(image)]}
    chatted = real.ollama.chat("seer:2b", [asked], options=BRIEF)
    generated = real.ollama.generate("seer:2b", "What?", images=asked["images"], options=BRIEF)
    assert chatted.prompt_eval_count == generated.prompt_eval_count == wanted.usage.prompt_tokens
    assert chatted.message.content == generated.response == wanted.choices[0].message.content
    kept = real.engine.model("seer:2b").tokenizer.decode(generated.context)
    assert "[image omitted]\nWhat?" in kept


def test_embed_gives_unit_vectors_and_the_older_route_the_models_own(pooling):
    texts, client = ["a cat", "the dog sat"], pooling.ollama
    wanted = asyncio.run(embed(pooling.engine, "embedder", texts))
    lengths = np.linalg.norm(wanted.vectors, axis=1, keepdims=True)
    reply = client.embed("embedder:latest", texts, options={"num_ctx": 2})
    assert reply.prompt_eval_count == wanted.tokens and reply.total_duration > 0
    np.testing.assert_allclose(reply.embeddings, wanted.vectors / lengths, atol=1e-3)
    own = client.embeddings("embedder", texts[0]).embedding
    np.testing.assert_allclose(own, wanted.vectors[0], atol=1e-2)
    [short] = client.embed("embedder", texts[0], dimensions=8).embeddings
    assert len(short) == 8 and np.linalg.norm(short) == pytest.approx(1) and lengths[0] > 2


def test_an_input_is_cut_only_on_request_and_bad_ones_are_refused(pooling):
    long = "cat " * 200
    assert pooling.ollama.embed("embedder", long, truncate=True).prompt_eval_count == 128
    for path, body, words in [
        ("embed", {"input": long}, "128"),
        ("embeddings", {"prompt": long}, "128"),
        ("embed", {"input": [1]}, "input"),
        ("embed", {"input": {"image": "eA=="}}, "input"),
        ("embed", {"input": "a", "dimensions": WIDTH + 1}, "dimensions"),
        ("embed", {"input": "a", "model": "reranker"}, "cannot embed"),
        ("chat", {"messages": HELLO}, "cannot generate"),
    ]:
        response = pooling.http.post(f"/api/{path}", json={"model": "embedder"} | body)
        assert response.status_code == 400 and words in response.json()["error"]


def test_an_embedding_model_is_listed_loaded_and_unloaded(pooling):
    client = pooling.ollama
    assert [one.model for one in client.list().models] == ["embedder:latest"]
    shown = client.show("embedder")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], WIDTH)
    assert client.embed("embedder", "a cat", keep_alive=0).embeddings
    loaded_soon(pooling, "embedder:latest", False)
    assert client.embed("embedder").embeddings == client.embeddings("embedder").embedding == []
    loaded_soon(pooling, "embedder:latest", True)
    assert client.generate("embedder", keep_alive=0).done_reason == "unload"
    loaded_soon(pooling, "embedder:latest", False)
