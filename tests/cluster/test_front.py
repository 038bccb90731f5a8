"""What clients and the owner see of a cluster. `test_on_ray.py` has Ray's own part."""

import json
import time

import anthropic
import ollama
import openai
import pytest

from tests.support.people import add_person, bearer, remove_person
from tests.support.serving import HELLO, ROUTES, events
from tests.support.upstream import mock_upstream

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
LONG = {"max_tokens": 3000, "ignore_eos": True, "stream": True}
STREAMS = ROUTES | {"/api/chat": {"messages": HELLO}}


def chat(front, text="Hello.", **headers):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
    return front.http.post(CHAT, json=body, headers=headers)


def one_token(path):
    own = {RESPONSES: {"max_output_tokens": 1}, "/api/chat": {"options": {"num_predict": 1}}}
    return own.get(path, {"max_tokens": 1})


def status(front, **headers):
    return front.http.get("/mag/status", headers=headers).json()


def command(front, headers=None, **fields):
    return front.http.post("/mag/commands", json=fields, headers=headers)


def until(condition):
    while not (value := condition()):
        time.sleep(0.02)
    return value


def slow_down(front):
    front.http.post("/mag/limits", json={"compute": 1}).raise_for_status()


def test_every_api_answers(front):
    for path, body in STREAMS.items():
        whole = front.http.post(path, json=body | one_token(path) | {"stream": False})
        assert whole.json()["model"] == "tiny-llama"
    assert [model.id for model in front.openai.models.list()] == ["tiny-llama"]
    assert front.http.post("/tokenize", json={"content": "ab"}).json()["tokens"]
    counted = front.http.post("/inference/anthropic/v1/messages/count_tokens", json=ROUTES[CHAT])
    assert counted.json()["input_tokens"] > 0
    assert front.http.get("/nothing").status_code == 404
    assert front.http.get(CHAT).status_code == 405


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", RESPONSES, "/api/chat"])
def test_a_conversation_keeps_its_name_without_a_header(path, front, replicas):
    def name(*texts):
        turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        body = {"input" if path == RESPONSES else "messages": turns} | one_token(path)
        front.http.post(path, json=body).raise_for_status()
        return replicas.calls[-1][0]

    assert name("One.") == name("One.", "Yes.", "More.") != name("Two.")


def test_a_session_header_names_the_conversation(front, replicas):
    for text in ("One.", "Two."):
        chat(front, text, **{"x-session-id": "mine"})
    assert len({conversation for conversation, _ in replicas.calls}) == 1


@pytest.mark.parametrize("path", STREAMS)
def test_a_death_before_the_first_byte_is_a_503(path, front, replicas):
    slow_down(front)
    replicas.parts_before_death = 0
    response = front.http.post(path, json=STREAMS[path] | {"stream": True})
    assert response.status_code == 503 and "send it again" in response.text


def test_a_death_in_mid_stream_is_an_error_to_each_client_library(front, replicas):
    slow_down(front)
    asks = {
        openai.APIError: lambda: front.openai.chat.completions.create(
            model="", messages=HELLO, stream=True
        ),
        anthropic.APIStatusError: lambda: front.anthropic.messages.create(
            model="", messages=HELLO, max_tokens=999, stream=True
        ),
        ollama.ResponseError: lambda: front.ollama.chat("tiny-llama", HELLO, stream=True),
    }
    for kind, ask in asks.items():
        replicas.parts_before_death, seen = 2, []
        with pytest.raises(kind, match="send it again"):
            seen.extend(ask())
        assert seen

    replicas.parts_before_death = 2
    told = list(front.openai.responses.create(model="", input="Hello.", stream=True))
    assert [each.sequence_number for each in told] == list(range(len(told)))
    assert told[-1].type == "response.failed" and told[-1].response.id == told[0].response.id
    assert told[-1].response.error.code == "server_error"
    assert 'mag_http_errors_total{person="",status="503"} 4.0' in front.http.get("/metrics").text


def test_a_client_that_hangs_up_ends_its_generation(front):
    slow_down(front)
    with front.http.stream("POST", CHAT, json=ROUTES[CHAT] | LONG):
        until(lambda: status(front)["sessions"])
    assert until(lambda: status(front)["sessions"][0]["finish_reason"]) == "cancelled"


def test_a_stop_ends_replies_with_an_error(front):
    slow_down(front)
    with front.http.stream("POST", CHAT, json=ROUTES[CHAT] | LONG) as response:
        front.engine.cancel_all()
        *_, last, _ = events(response.iter_lines())
    assert last["error"]["message"] == "mag is stopping"


def test_with_no_replica_it_says_so_until_one_is_back(front, replicas):
    for label in list(replicas.running):
        replicas.remove(label)
    assert status(front)["error"] == "0 of 2 replicas are ready"
    assert front.http.get("/health").status_code == chat(front).status_code == 503
    replicas.add("east")
    assert status(front)["error"] == "1 of 2 replicas are ready"
    assert front.http.get("/health").status_code == chat(front).status_code == 200


def test_a_slow_replica_stays_in_the_status_and_its_commands_fail_aloud(front, replicas):
    replicas.silent.add("r2")
    assert [device["box"] for device in status(front)["devices"]] == ["east", "west"]
    assert command(front, kind="release").status_code == 503


def test_keys_hold_at_once_and_stay_at_the_front(start_front, replicas):
    front, ada = start_front(api_key="secret"), add_person("ada")
    assert chat(front).status_code == 401 and not replicas.calls
    assert chat(front, **bearer(ada)).status_code == 200
    assert chat(front, **{"x-api-key": "secret"}).status_code == 200
    assert [call.caller.person.name for _, call in replicas.calls] == ["ada", ""]
    assert ada not in repr(replicas.calls) and "secret" not in repr(replicas.calls)

    (own,) = status(front, **bearer(ada))["sessions"]
    (owners,) = [s for s in status(front, **bearer("secret"))["sessions"] if s["id"] != own["id"]]
    assert command(front, bearer(ada), kind="pause", session=owners["id"]).status_code == 400
    assert command(front, bearer(ada), kind="limit", compute=5).status_code == 403
    unload = {"model": "tiny-llama", "keep_alive": 0}
    assert front.http.post("/api/chat", json=unload, headers=bearer(ada)).status_code == 403
    remove_person("ada")
    assert chat(front, **bearer(ada)).status_code == 401


def test_a_removed_key_ends_its_running_reply(front):
    ada = add_person("ada")
    slow_down(front)
    with front.http.stream("POST", CHAT, json=ROUTES[CHAT] | LONG, headers=bearer(ada)):
        until(lambda: status(front)["sessions"])
        remove_person("ada")
        assert until(lambda: status(front)["sessions"][0]["finish_reason"]) == "cancelled"


def test_a_proxied_request_is_not_the_owners(front):
    proxied = {"x-forwarded-for": "192.0.2.7"}
    assert front.http.get("/mag/status", headers=proxied).status_code == 403
    assert chat(front, host="other.example").status_code == 403


@pytest.mark.parametrize("stream", [False, True])
def test_stored_responses_outlive_their_replica(stream, front, replicas):
    def create(**fields):
        answer = front.openai.responses.create(
            model="", max_output_tokens=2, stream=stream, **fields
        )
        return list(answer)[-1].response if stream else answer

    first = create(input="One.")
    replicas.add("north")
    replicas.remove("r1")
    replicas.remove("r2")
    second = create(input="Two.", previous_response_id=first.id)
    assert second.previous_response_id == first.id and second.store is True
    assert second.usage.input_tokens > first.usage.input_tokens
    assert replicas.calls[0][0] == replicas.calls[1][0]
    assert front.openai.responses.retrieve(second.id) == second
    listed = front.openai.responses.input_items.list(second.id, order="asc").data
    assert [item.role for item in listed] == ["user", "assistant", "user"]
    with pytest.raises(openai.NotFoundError):
        front.openai.responses.retrieve(create(input="Three.", store=False).id)
    ada = bearer(add_person("ada"))
    assert front.http.get(f"{RESPONSES}/{first.id}", headers=ada).status_code == 404


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_must_be_stored_and_cannot_fails(stream, front, own_home):
    (own_home / "data/responses.sqlite").mkdir(parents=True)
    body = {"input": "One.", "max_output_tokens": 1, "store": True, "stream": stream}
    response = front.http.post(RESPONSES, json=body)
    if stream:
        assert list(events(response.iter_lines()))[-1]["type"] == "response.failed"
    assert "was not stored" in response.text and response.status_code == (200 if stream else 507)


def test_history_and_totals_count_each_request_once_and_keep_the_dead(front, replicas):
    for number in range(6):
        chat(front, f"{number}.")
    assert front.http.post(CHAT, json={"messages": 1}).status_code == 400
    assert {session["box"] for session in status(front)["sessions"]} == {"east", "west"}
    until(lambda: len(front.http.get("/mag/usage?requests=99").json()) == 6)
    replicas.remove("r1")
    totals = status(front)["totals"]
    assert (totals["requests"], totals["refused"], totals["output_tokens"]) == (6, 1, 12)
    assert len(front.http.get("/mag/usage?requests=99").json()) == 6
    assert "mag_requests_total 6.0" in front.http.get("/metrics").text


def test_a_command_reaches_only_its_sessions_replica(front):
    for number in range(6):
        chat(front, f"{number}.")
    slow_down(front)
    with front.http.stream("POST", CHAT, json=ROUTES[CHAT] | LONG) as response:
        (running,) = until(lambda: [s for s in status(front)["sessions"] if not s["finish_reason"]])
        assert command(front, kind="pause", session=running["id"]).is_success
        paused = until(lambda: [s for s in status(front)["sessions"] if s["state"] == "paused"])
        assert [each["id"] for each in paused] == [running["id"]]
        assert command(front, kind="cancel", session=running["id"]).is_success
        assert "cancelled" in response.read().decode()
    for unknown in ("1", "r9/1", "r1/999"):
        assert command(front, kind="cancel", session=unknown).status_code == 400


def test_limits_hold_for_a_box_and_for_replicas_that_come_later(front, replicas):
    def computes():
        return {each["box"]: each["limits"]["compute"] for each in status(front)["devices"]}

    assert command(front, kind="limit", compute=80).is_success
    assert command(front, kind="limit", compute=30, box="west").is_success
    assert computes() == {"east": 80, "west": 30}
    refused = command(front, kind="limit", compute=30, box="south")
    assert refused.json()["error"]["message"] == "there is no box 'south': use east, west"
    replicas.remove("r2")
    replicas.add("west")
    replicas.add("north")
    status(front)
    assert computes() == {"east": 80, "north": 80, "west": 30}


def test_models_load_everywhere_but_cannot_be_changed(front, replicas, model):
    def states():
        return {each.engine.snapshot.models[0].state for each in replicas.running.values()}

    assert front.http.post("/mag/unload").is_success
    until(lambda: states() == {"unloaded"})
    assert front.http.post("/mag/load").json() == {"model": "tiny-llama"}
    until(lambda: states() == {"ready"})
    other = front.http.post("/mag/load", json={"model": str(model.with_name("other.gguf"))})
    assert other.status_code == 400 and "a cluster keeps its models" in other.text
    assert command(front, kind="unload", forget=True).status_code == 400


def test_the_front_relays_foreign_models_without_mags_keys(start_front, replicas):
    with mock_upstream() as upstream:
        front, ada = start_front(upstream=upstream.url), add_person("ada")
        for name in ("tiny-llama:latest", "some-cloud-model"):
            body = {"model": name, "messages": HELLO, "max_tokens": 1}
            front.http.post(CHAT, json=body, headers=bearer(ada))
    assert [json.loads(call.body)["model"] for _, call in replicas.calls] == ["tiny-llama:latest"]
    ((_, headers, body),) = upstream.seen
    assert b"some-cloud-model" in body and ada not in str(headers)
