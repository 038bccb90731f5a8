"""Replicas behind the server: what has to be rebuilt in a child, and what a client sees."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from mag.hardware import usable_threads
from mag.library import LocalModel
from tests.support.chat import THINKING_XML
from tests.support.engines import until
from tests.support.models import tiny_model
from tests.support.people import add_person, bearer, remove_person
from tests.support.processes import mag, record_of, started, wait_for
from tests.support.replicas import children, only_on, replicated
from tests.support.serving import HELLO, ROUTES, Served, events
from tests.support.vision import KINDS, picture, tiny_vision_model, user

SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SWITCH |= {"additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "flip", "parameters": SWITCH}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SWITCH}}
PLAIN = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}


@contextmanager
def serving(path):
    with ExitStack() as stack:
        engine = stack.enter_context(replicated(disk=0))
        engine.add_model(LocalModel("m", path))
        engine.load()
        yield Served.start(engine, stack)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=65536, template=THINKING_XML)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


def from_each(server, path, body):
    """The first choice, from the first replica and from the second."""
    choices = []
    for number in (0, 1):
        with only_on(server.engine, number):
            response = server.http.post(path, json={"temperature": 0, "max_tokens": 200} | body)
        assert response.status_code == 200, response.text
        choices.append(response.json()["choices"][0])
    return choices


def test_a_child_keeps_to_tools_and_schemas(server):
    body = PLAIN | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    for choice in from_each(server, "/v1/chat/completions", body):
        call = choice["message"]["tool_calls"][0]["function"]
        assert call["name"] == "flip" and list(json.loads(call["arguments"])) == ["on"]
    own, childs = from_each(server, "/v1/chat/completions", PLAIN | {"response_format": FORMAT})
    assert own == childs and list(json.loads(childs["message"]["content"])) == ["on"]
    own, childs = from_each(server, "/v1/completions", {"prompt": "A", "response_format": FORMAT})
    assert own == childs and list(json.loads(childs["text"])) == ["on"]


def test_a_child_stops_at_a_stop_string_and_scores_a_prompt(server):
    body = PLAIN | {"logit_bias": {str(ord("x")): 100}, "stop": "xxx"}
    own, childs = from_each(server, "/v1/chat/completions", body)
    assert own == childs and childs["finish_reason"] == "stop"
    latest = max(server.engine.snapshot.sessions, key=lambda session: session.since)
    assert (latest.device, latest.output_tokens) == ("cpu#2", 3)
    body = {"prompt": "Once upon", "echo": True, "logprobs": 2, "max_tokens": 2, "n": 2}
    own, childs = from_each(server, "/v1/completions", body)
    assert own == childs and len(childs["logprobs"]["tokens"]) == 11


def test_a_stored_response_goes_on_at_another_replica_and_both_are_in_history(server):
    headers = {"x-mag-agent": "stored"}
    body = {"input": "Hello. " * 40, "max_output_tokens": 4}
    with only_on(server.engine, 1):
        first = server.http.post("/v1/responses", json=body, headers=headers).json()
    with only_on(server.engine, 0):
        body = {"input": "More.", "max_output_tokens": 4, "previous_response_id": first["id"]}
        second = server.http.post("/v1/responses", json=body, headers=headers).json()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]

    def recorded():
        latest = server.http.get("/mag/usage", params={"requests": 50}).json()
        return sum(record["agent"] == "stored" for record in latest) == 2

    until(recorded)
    metrics = server.http.get("/metrics").text
    assert re.findall(r'mag_usage_requests_total.*agent="stored".* (.*)', metrics) == ["2.0"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_stream_whose_replica_is_killed_ends_with_an_error(server, path):
    until(lambda: children(server.engine))
    body = ROUTES[path] | {"stream": True, "max_tokens": 60_000}
    with only_on(server.engine, 1) as child, server.http.stream("POST", path, json=body) as reply:
        until(
            lambda: any(
                s.output_tokens > 50 and s.state == "decode" for s in child.snapshot.sessions
            )
        )
        psutil.Process(child.pid).kill()
        error = [each for each in events(reply.iter_lines()) if each != "[DONE]"][-1]["error"]
    assert error["type"] in ("server_error", "api_error") and "try again" in error["message"]


def test_a_child_reads_images(tmp_path):
    with serving(tiny_vision_model(tmp_path, next(iter(KINDS)))[0]) as server:
        answers = [
            from_each(server, "/v1/chat/completions", {"messages": [user(picture(seed=seed), "?")]})
            for seed in (1, 2)
        ]
        body = {"messages": [user(picture(seed=3), "?")], "max_tokens": 8, "temperature": 0}
        with only_on(server.engine, 1):
            cold = server.http.post("/v1/chat/completions", json=body).json()
        assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] < 20
        assert from_each(server, "/v1/chat/completions", body) == 2 * cold["choices"]
    assert all(own == childs for own, childs in answers) and answers[0] != answers[1]


def test_people_see_and_lose_only_their_own_work_on_a_child(model, own_home):
    ann, bob = add_person("ann"), add_person("bob")
    body = {"prompt": "Once", "max_tokens": 60_000}
    with serving(model) as server, ThreadPoolExecutor() as pool, only_on(server.engine, 1):
        reply = pool.submit(server.http.post, "/v1/completions", json=body, headers=bearer(ann))
        (session,) = until(lambda: server.engine.snapshot.sessions)
        assert server.http.get("/mag/status", headers=bearer(bob)).json()["sessions"] == []
        cancel = {"kind": "cancel", "session": session.id}
        assert (
            server.http.post("/mag/commands", json=cancel, headers=bearer(bob)).status_code == 400
        )
        remove_person("ann")
        assert reply.result().status_code == 401
        until(lambda: server.engine.snapshot.sessions[0].finish_reason == "cancelled")


@pytest.mark.long
@pytest.mark.skipif(usable_threads() < 2, reason="needs a core for each replica")
def test_the_command_serves_through_a_kill_and_its_replicas_die_with_it(model, own_home):
    arguments = "--device", "cpu", "--replicas", 2, "--port", 0, "--no-tune", "--draft", "off"
    with started("serve", model, *arguments, stderr=subprocess.DEVNULL) as process:
        url, me = f"http://127.0.0.1:{record_of(process).port}", psutil.Process(process.pid)
        http = httpx.Client(base_url=url, trust_env=False, timeout=120)

        def workers():
            every = me.children(recursive=True)
            return [each for each in every if "mag.replicas.worker" in each.cmdline()]

        def childs(state):
            sessions = http.get("/mag/status").json()["sessions"]
            return any(s["device"] == "cpu#2" and s["state"] == state for s in sessions)

        def counted(letter):
            """As a client does, it tries again after a 503."""
            bias = {"logit_bias": {str(ord(letter)): 100}}
            body = {"prompt": letter * 99, "max_tokens": 3000} | bias
            for tries in range(1, 4):
                if (response := http.post("/v1/completions", json=body)).status_code != 503:
                    assert response.json()["choices"][0]["text"] == letter * 3000
                    return tries
            return None

        with http, ThreadPoolExecutor(6) as pool:
            wait_for(
                lambda: any(
                    d["memory"]["scratch"] for d in http.get("/mag/status").json()["devices"][1:]
                )
            )
            worker = workers()[-1]
            if hasattr(me, "cpu_affinity"):
                assert set(me.cpu_affinity()).isdisjoint(worker.cpu_affinity())
            replies = [pool.submit(counted, letter) for letter in "abcdef"]
            wait_for(lambda: childs("decode"))
            worker.kill()
            assert {reply.result() for reply in replies} <= {1, 2}
            again = wait_for(lambda: [each for each in workers() if each != worker])
        process.kill()
        assert psutil.wait_procs(again, 120)[1] == []


def test_more_replicas_than_cores_are_refused(model):
    result = mag("serve", model, "--device", "cpu", "--replicas", 1024, "--port", 0)
    assert result.returncode and "1024 replicas need a core each" in result.stderr
