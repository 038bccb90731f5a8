"""What the server keeps of requests: the log of errors, history, and labelled metrics."""

import logging
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mag.engine import QueueFullError
from mag.engine.commands import Unload
from mag.history.record import RequestRecord
from mag.history.store import history_file
from mag.server.usage import error_log, names
from mag.tui.client import ControlClient, ForbiddenError
from tests.support.engines import until
from tests.support.models import tiny_model
from tests.support.people import add_person, bearer, remove_person
from tests.support.pooling import tiny_encoder
from tests.support.serving import HELLO, ROUTES, complete, real_server

pytestmark = pytest.mark.usefixtures("own_home")

SECRET = "hunter2secret"


def samples(server, name, headers=None):
    families = text_string_to_metric_families(server.http.get("/metrics", headers=headers).text)
    return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]


def rows(server, by, headers=None):
    report = server.http.get("/mag/usage", headers=headers).raise_for_status().json()
    return {row["name"]: row for row in report["rows"][by]}


def record(server, **fields):
    server.http.get("/health")  # it has started
    for observer in server.engine.accounting.observers:
        observer(RequestRecord(time.time(), **fields))


def lines(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "mag.requests"]


@pytest.mark.parametrize("path", [*ROUTES, "/api/chat", "/api/embed", "/v1/embeddings", "/infill"])
def test_a_refusal_on_any_route_leaves_a_line_and_a_count(serve, caplog, path):
    server, right = serve(api_key="right"), bearer("right") | {"x-mag-agent": "coder"}
    assert server.http.post(f"{path}?key={SECRET}", headers=bearer(SECRET)).status_code == 401
    assert server.http.post(path, content=f'{{"{SECRET}', headers=right).status_code == 400
    assert lines(caplog) == [
        f"a request from 127.0.0.1: refused with 401 at {path}: a wrong or missing key",
        f"coder: refused with 400 at {path}: bad request",
    ]
    counts = samples(server, "mag_http_errors_total", right)
    assert {labels["status"]: value for labels, value in counts} == {"401": 1, "400": 1}
    assert server.engine.accounting.totals.refused == 2
    assert {name: row["refused"] for name, row in rows(server, "agent", right).items()} == {
        "": 1,
        "coder": 1,
    }


def test_a_line_says_why_and_quotes_nothing_of_the_request(serve, caplog):
    server = serve()
    chat = "/v1/chat/completions"
    server.http.post(f"/v1/v1/{SECRET}/completions")
    server.http.post(chat, json={"messages": SECRET})
    server.http.post(chat, json={"messages": [{"role": "user", "content": "é " * 40_000}]})
    server.http.post(chat, content=b" " * ((32 << 20) + 1))
    server.engine.refusal = QueueFullError("256 requests are in the queue")
    server.http.post(chat, json={"messages": HELLO})
    server.engine.refusal = RuntimeError(SECRET)
    server.http.post(chat, json={"messages": HELLO})
    expected = [
        "refused with 404 at /v1/v1/*/completions: not found",
        f"refused with 400 at {chat}: bad request, for the field messages",
        f"refused with 400 at {chat}: prompt is too long",
        f"refused with 413 at {chat}: the request's body is over",
        f"refused with 429 at {chat}: 256 requests are in the queue",
        f"failed with 500 at {chat}: internal server error",
    ]
    for line, part in zip(lines(caplog), expected, strict=True):
        assert part in line and SECRET not in line


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_the_engine_has_a_line_and_is_not_counted_twice(serve, caplog, stream):
    server = serve()
    server.engine.failure = SECRET
    server.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": stream})
    [line] = lines(caplog)
    assert "failed with 500" in line and SECRET not in line
    assert samples(server, "mag_http_errors_total") == [({"person": "", "status": "500"}, 1)]
    assert server.engine.accounting.totals.errors == 0 and not rows(server, "agent")


def test_a_flood_of_refusals_is_counted_whole_in_bounded_room(serve, caplog, monkeypatch):
    monkeypatch.setattr(error_log, "WINDOW_SECONDS", 3600)
    server = serve()
    for number in range(100):
        server.http.get(f"/{number}", headers={"x-mag-agent": f"agent {number}"})
    assert len(lines(caplog)) == error_log.MOST_LINES
    assert samples(server, "mag_http_errors_total") == [({"person": "", "status": "404"}, 100)]
    agents = rows(server, "agent")
    assert len(agents) == names.MOST_AGENTS + 1
    assert sum(row["refused"] for row in agents.values()) == 100


def test_lines_that_were_left_out_are_summed_up(serve, caplog, monkeypatch):
    monkeypatch.setattr(error_log, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(error_log, "MOST_LINES", 0)
    serve().http.get("/nowhere")
    assert until(lambda: lines(caplog)) == ["refused with 404, and not logged: 1 more in 0 s"]


def test_labels_are_escaped_and_bounded(serve):
    server, odd = serve(), 'a"} 1\nmag_healthy{x="\\'
    for agent in (odd, *map(str, range(100))):
        record(server, agent=agent, model="m\udc80", prompt_tokens=10, queue_seconds=0.3)
    counted = {labels["agent"]: n for labels, n in samples(server, "mag_usage_requests_total")}
    assert len(counted) == names.MOST_AGENTS + 1 and sum(counted.values()) == 101
    assert counted[odd] == 1 and len(samples(server, "mag_healthy")) == 1
    buckets = {s["le"]: n for s, n in samples(server, "mag_request_queue_seconds_bucket")}
    assert (buckets["0.25"], buckets["0.5"], buckets["+Inf"]) == (0, 101, 101)
    assert not samples(server, "mag_usage_joules_total")
    assert list(rows(server, "model")) == ["m?"]


def test_people_without_a_name_share_one_series(serve):
    server = serve()
    for account in ("", "uid 1001"):
        record(server, person_id=account, agent="pi", model="m")
    assert [value for _, value in samples(server, "mag_usage_requests_total")] == [2]


def test_with_history_off_nothing_is_written(serve):
    server = serve(history=0)
    record(server, agent="pi")
    assert not rows(server, "agent") and not history_file().exists()
    assert samples(server, "mag_usage_requests_total")


@pytest.mark.parametrize("query", ["since=soon", "until=nan", "requests=-1", "requests=inf"])
def test_a_bad_query_is_refused(serve, query):
    response = serve().http.get(f"/mag/usage?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.split("=")[0])


def test_each_person_has_their_own_requests_and_sees_no_other_s(tmp_path, caplog):
    keys = {name: bearer(add_person(name)) for name in ("ana", "bo")}
    models = tiny_model(tmp_path / "chat", "llama"), tiny_encoder(tmp_path / "embed")
    with real_server(*models) as server, caplog.at_level(logging.INFO, "mag.requests"):
        for name, key in keys.items():
            headers = key | {"x-mag-agent": f"{name}-agent"}
            body = {"prompt": SECRET, "max_tokens": 4, "ignore_eos": True}
            server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
        server.http.post("/v1/embeddings", json={"input": SECRET}, headers=keys["ana"])
        server.http.post("/v1/embeddings", json={}, headers=keys["bo"])
        complete(server)
        until(lambda: sum(row["requests"] for row in rows(server, "person").values()) == 4)
        figures = {n: (r["requests"], r["refused"]) for n, r in rows(server, "person").items()}
        assert figures == {"ana": (2, 0), "bo": (1, 1), "": (1, 0)}
        assert lines(caplog)[0].startswith("ana/ana-agent: ")

        chat, embedding = server.http.get("/mag/usage?requests=9", headers=keys["ana"]).json()
        assert (chat["output_tokens"], embedding["task"]) == (4, "embed")
        assert min(embedding["load_seconds"], embedding["prefill_seconds"]) > 0
        for path in ("/metrics", "/mag/usage", "/mag/usage?requests=9"):
            seen = server.http.get(path, headers=keys["bo"]).text
            assert "bo-agent" in seen and "ana" not in seen
        assert "ana-agent" in server.http.get("/metrics").text

        remove_person("ana")
        assert not rows(server, "person", bearer(add_person("ana")))
    assert SECRET.encode() not in history_file().read_bytes()
    assert history_file().stat().st_mode & 0o077 == 0


def test_a_line_says_that_a_route_is_the_owners_and_that_mag_itself_asked(serve, caplog):
    server, key = serve(), add_person("ben")
    with pytest.raises(ForbiddenError):
        ControlClient(str(server.http.base_url), key).send(Unload())
    assert lines(caplog) == [
        "ben/mag: refused with 403 at /mag/commands: only mag's owner may do that"
    ]


def test_a_chat_with_an_embedding_model_is_logged_as_a_fault_of_that_field(tmp_path, caplog):
    with real_server(tiny_encoder(tmp_path / "e")) as server:
        body = {"model": server.engine.models()[0].id, "messages": HELLO}
        assert server.http.post("/v1/chat/completions", json=body).status_code == 400
    [line] = lines(caplog)
    assert line.endswith("bad request, for the field model")
