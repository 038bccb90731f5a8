"""Several replies to one request, and the scores of its prompts, on a real engine."""

import http.client
import json
import math
from collections import defaultdict

import httpx
import pytest
import torch

from mag.engine.commands import Cancel
from mag.server import service
from mag.server.api.completions import Completions
from mag.server.errors import ApiError
from tests.support.engines import until
from tests.support.models import PLAIN_TOKENS, tiny_model
from tests.support.oracles import transformers_logits
from tests.support.serving import HELLO, complete, events, real_server

SAMPLED = {"model": "m", "temperature": 1.5, "max_tokens": 10}
TEXT = "So é, then ~~ and more."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tiny_model(tmp_path_factory.mktemp("model"), "qwen35", "hf")
    with real_server(path, kv="f16", quantize="none") as server:
        yield server


def streamed(server, **fields):
    """A stream of Completions, put together as the choices of a whole reply."""
    *chunks, done = events(complete(server, stream=True, **fields).iter_lines())
    assert done == "[DONE]"
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        if (choice := choices.setdefault(part["index"], part)) is not part:
            assert choice["finish_reason"] is None
            choice["text"] += part["text"]
            choice["finish_reason"] = part["finish_reason"]
            for name, values in (part["logprobs"] or {}).items():
                choice["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def whole(server, **fields):
    response = complete(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def test_each_chat_choice_has_its_own_seed_and_the_prompt_counts_once(server):
    create = server.openai.chat.completions.create
    before = server.engine.snapshot.totals
    reply = create(messages=HELLO, n=6, seed=7, logprobs=True, **SAMPLED)
    after, usage = server.engine.snapshot.totals, reply.usage
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == list(range(6)) and len(set(texts)) == 6
    assert [len(choice.logprobs.content) for choice in reply.choices] == [10] * 6
    assert after.cached_tokens - before.cached_tokens >= 5 * (usage.prompt_tokens - 1)
    alone = create(messages=HELLO, seed=9, **SAMPLED)
    assert alone.choices[0].message.content == texts[2]
    assert (usage.prompt_tokens, usage.completion_tokens) == (alone.usage.prompt_tokens, 60)
    assert usage.total_tokens == usage.prompt_tokens + 60

    with server.openai.chat.completions.stream(
        messages=HELLO, n=6, seed=7, stream_options={"include_usage": True}, **SAMPLED
    ) as stream:
        list(stream)
        final = stream.current_completion_snapshot
    assert [choice.message.content for choice in final.choices] == texts
    assert {choice.finish_reason for choice in final.choices} == {"length"}
    assert final.usage.total_tokens == usage.total_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_constraint_and_ends_by_itself(server, stream):
    words = ["a", "bb" * 9, "cccccc"]
    fields = {"messages": HELLO, "n": 8, "seed": 1, "temperature": 50, "stream": stream}
    fields |= {"guided_json": {"enum": words}, "top_k": 0, "top_p": 1}
    response = server.http.post("/v1/chat/completions", json=fields)
    texts, ends = defaultdict(str), []
    for part in list(events(response.iter_lines()))[:-1] if stream else [response.json()]:
        for choice in part["choices"]:
            texts[choice["index"]] += choice.get("delta", choice.get("message")).get("content", "")
            ends += filter(None, [choice["finish_reason"]])
    said = [json.loads(text) for text in texts.values()]
    assert ends == ["stop"] * 8 and len(said) == 8 and len(set(said)) > 1 and set(said) <= {*words}


@pytest.mark.parametrize("prompts", [["One,", "Two or three"], [[79, 110], [84, 119, 111]]])
@pytest.mark.filterwarnings("ignore:deprecated")
def test_several_prompts_are_answered_in_order(server, prompts):
    alone = [whole(server, prompt=prompt)[0]["text"] for prompt in prompts]
    reply = server.openai.completions.create(
        model="m", prompt=prompts, n=2, best_of=2, temperature=0, max_tokens=8
    )
    expected = [alone[0], alone[0], alone[1], alone[1]]
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
    assert [c["text"] for c in streamed(server, prompt=prompts, n=2)] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        sum(map(len, prompts)),
        32,
    )


@pytest.mark.parametrize("fields", [{"prompt": ["a", "b"]}, {"prompt": "a", "n": 2}])
def test_a_caller_that_takes_one_reply_refuses_to_drop_others(server, fields):
    with pytest.raises(ApiError, match=f"^{list(fields)[-1]}: "):
        service.Service(server.engine).prepare(Completions(fields).ask, {}, "")


def test_one_bad_prompt_queues_none(server):
    before = server.engine.snapshot.totals.requests
    for bad in ("x" * 5000, [99999]):
        assert complete(server, ["fine", bad]).status_code == 400
    assert server.engine.snapshot.totals.requests == before


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_every_choice(server, stream):
    fields = {"prompt": "On", "n": 9, "max_tokens": -1, "ignore_eos": True, "stream": stream}
    headers = {"x-mag-agent": f"leaver-{stream}"}

    def own():
        return [s for s in server.engine.snapshot.sessions if s.agent == headers["x-mag-agent"]]

    address = httpx.URL(server.url)
    connection = http.client.HTTPConnection(address.host, address.port)
    connection.request("POST", "/v1/completions", json.dumps(fields), headers)
    until(lambda: len(own()) == 9)
    connection.close()
    until(lambda: all(session.finish_reason for session in own()))
    assert [session.finish_reason for session in own()] == ["cancelled"] * 9


def test_cancelling_one_choice_ends_the_request(server):
    fields = {"prompt": "Up", "n": 3, "max_tokens": -1, "ignore_eos": True, "stream": True}

    def own():
        return [s for s in server.engine.snapshot.sessions if s.agent == "cut"]

    headers = {"x-mag-agent": "cut"}
    with server.http.stream("POST", "/v1/completions", json=fields, headers=headers) as response:
        server.engine.command(Cancel(until(own)[1].id))
        assert "cancelled" in list(events(response.iter_lines()))[-2]["error"]["message"]
    until(lambda: [session.finish_reason for session in own()] == ["cancelled"] * 3)


@pytest.mark.parametrize("read", [whole, streamed])
@pytest.mark.parametrize("limit", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(server, read, limit):
    tokens = server.http.post("/tokenize", json={"content": TEXT}).json()["tokens"]
    expected = transformers_logits(server.engine.model().path, tokens).log_softmax(-1)[:-1]
    own = expected.gather(1, torch.tensor(tokens[1:])[:, None]).flatten().tolist()
    whole(server, prompt=TEXT)  # so the choices that score nothing need not wait
    choices = read(server, prompt=[TEXT, tokens], n=2, echo=True, logprobs=3, max_tokens=limit)
    assert len(choices) == 4
    for choice in choices:
        scores, count = choice["logprobs"], len(tokens)
        assert choice["text"].startswith(TEXT) and (limit or choice["text"] == TEXT)
        assert choice["finish_reason"] == "length"
        assert {len(values) for values in scores.values()} == {count + limit}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][1:count] == pytest.approx(own, abs=0.05)
        for top, row in zip(scores["top_logprobs"][1:], expected, strict=False):
            assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=0.05)
        assert scores["tokens"][2:6] == [" ", "bytes:\\xc3", "bytes:\\xa9", ","]
        assert scores["text_offset"][:6] == [0, 1, 2, 3, 3, 4]
        assert (
            scores["text_offset"][count - 1 : count + 1] == [len(TEXT) - 1, len(TEXT)][: limit + 1]
        )


def test_an_added_first_token_has_no_width(server, monkeypatch):
    monkeypatch.setattr(server.engine.model().tokenizer, "add_bos", True)
    response = complete(server, "end", echo=True, logprobs=0, max_tokens=0).json()
    scores = response["choices"][0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (["<|endoftext|>", *"end"], [0, 0, 1, 2])
    assert math.isfinite(scores["token_logprobs"][1])
    assert response["usage"]["completion_tokens"] == 0


def test_an_end_token_is_scored_too_since_harnesses_drop_the_last_entry(server):
    ending = {"logit_bias": {PLAIN_TOKENS: 100}, "max_tokens": 1, "logprobs": 1}
    choice = whole(server, prompt=[[72, 105]], echo=True, **ending)[0]
    assert (choice["text"], choice["finish_reason"]) == ("Hi", "stop")
    assert choice["logprobs"]["tokens"] == ["H", "i", "<|endoftext|>"]
    assert whole(server, prompt="Hi", **ending)[0]["logprobs"]["tokens"] == []


def test_too_many_scores_are_refused(server):
    assert service.MAX_SCORES < 128 * 400 * 21
    response = complete(server, "x" * 400, n=128, echo=True, logprobs=20)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "echo")


def test_tokenize_and_detokenize(server, monkeypatch):
    def post(route="/tokenize", **fields):
        return server.http.post(route, json=fields).json()

    text, end = "é<|endoftext|>", PLAIN_TOKENS
    assert post(content=text) == {"tokens": [0xC3, 0xA9, end]}
    assert post(content=text, parse_special=False) == {"tokens": list(text.encode())}
    assert post(content=["a", 7, "b"]) == {"tokens": [97, 7, 98]}
    assert post() == {"tokens": []} and post("/detokenize") == {"content": ""}
    pieces = [(one["id"], one["piece"]) for one in post(content="aé", with_pieces=True)["tokens"]]
    assert pieces == [(97, "a"), (0xC3, [0xC3]), (0xA9, [0xA9])]
    assert post("/detokenize", tokens=[0xC3, 0xA9, end]) == {"content": text}
    monkeypatch.setattr(server.engine.model().tokenizer, "add_bos", True)
    assert post(content="a")["tokens"] == [97]
    assert post(content="a", add_special=True)["tokens"] == [end, 97]
    for bad in (
        {"content": "x" * (3 << 20)},
        {"content": [1.5]},
        {"content": [-1]},
        {"prompt": "a"},
    ):
        assert [post(**bad)["error"]["param"]] == list(bad)
    for tokens in ([99999], ["1"], "a"):
        assert post("/detokenize", tokens=tokens)["error"]["param"] == "tokens"
