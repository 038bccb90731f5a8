"""Stored responses, through the official client."""

import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from secrets import token_hex
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList

from mag import database
from mag.chat.conversation import IMAGE_MARK
from mag.server.storage import responses
from tests.support.access import is_private
from tests.support.chat import READ, xml_call
from tests.support.serving import HELLO, events, function, real_server
from tests.support.upstream import mock_upstream
from tests.support.vision import image_part, picture, tiny_vision_model

TOOL = {"type": "function", **function(READ)}
OTHER = {"x-forwarded-for": "someone"}  # not the owner
either_way = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(autouse=True)
def file(own_home):
    return own_home / "data" / "responses.sqlite"


def respond(server, given="Hello.", *, streamed=False, **fields):
    reply = server.openai.responses.create(model="", input=given, stream=streamed, **fields)
    if not streamed:
        return reply
    with reply:  # it leaves at the last event, as agents do
        return next(event.response for event in reply if event.type == "response.completed")


def status(server, response, **headers):
    return server.http.get(f"/v1/responses/{response.id}", headers=headers).status_code


def reference(item):
    return {"type": "item_reference", "id": item.id}


def rows(file, table):
    with closing(sqlite3.connect(file)) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def days_later(monkeypatch, days):
    monkeypatch.setattr(responses, "time", SimpleNamespace(time=lambda: time.time() + days * 86400))


@either_way
def test_a_follow_up_finds_its_response_at_once_and_hits_the_cache(serve, streamed):
    server = serve(f"Plan.\n</think>\n\nReading.\n{xml_call('read', path='a')}")
    first = respond(server, streamed=streamed, tools=[TOOL])
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "x"}
    second = respond(server, [result], tools=[TOOL], previous_response_id=first.id)
    assert first.store and second.previous_response_id == first.id
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert server.openai.responses.retrieve(first.id).to_dict() == first.to_dict()

    respond(server, [*HELLO, *(item.to_dict() for item in first.output), result], tools=[TOOL])
    respond(server, [*HELLO, *map(reference, first.output), result], tools=[TOOL])
    assert len({server.engine.prompt_text(index) for index in (1, 2, 3)}) == 1


def test_instructions_and_tools_are_not_inherited(serve):
    server = serve()
    given = [{"role": "developer", "content": "Stays."}, *HELLO]
    first = respond(server, given, instructions="Goes.", tools=[TOOL])
    respond(server, "More.", previous_response_id=first.id, instructions="New.")
    prompt = server.engine.prompt_text()
    assert prompt.startswith("<|im_start|>system\nNew.\n\nStays.<|im_end|>")
    assert "Goes." not in prompt and READ.description not in prompt


def test_input_items_are_listed_in_pages_and_can_be_referred_to(serve):
    server = serve()
    twice = {"role": "user", "content": "Again.", "id": "msg_1"}
    first = respond(server, [twice, {"role": "assistant", "content": "Yes."}, twice])
    second = respond(server, "'); DROP TABLE nodes; -- \0", previous_response_id=first.id)
    items = list(server.openai.responses.input_items.list(second.id, limit=2, order="asc"))
    texts = [item.content[0].text for item in items]
    assert texts == ["Again.", "Yes.", "Again.", "Hi.", "'); DROP TABLE nodes; -- \0"]
    assert items[3].id == first.output[0].id

    route = f"/v1/responses/{second.id}/input_items"
    newest_first = ResponseItemList.model_validate_json(server.http.get(route).text, strict=True)
    assert [item.id for item in newest_first.data] == [item.id for item in reversed(items)]
    respond(server, [{"id": items[-1].id}])
    assert "DROP TABLE" in server.engine.prompt_text()
    for query in ("limit=0", "limit=101", "order=up", "after=nothing"):
        error = server.http.get(f"{route}?{query}").json()["error"]
        assert error["param"] == query.partition("=")[0]
    assert server.http.get(f"/v1/responses/{second.id}?stream=true").status_code == 400


def test_odd_text_is_stored_and_odd_ids_are_unknown(serve):
    http = serve().http
    first = http.post("/v1/responses", content=rb'{"input": "a\ud800"}').json()
    listed = http.get(f"/v1/responses/{first['id']}/input_items").json()
    assert listed["data"][0]["content"][0]["text"] == "a\ud800"
    for odd in ("\ud800", "' OR 1=1 --", "x" * 9999, 5, ["a"], f"item_{first['id'][5:]}_1"):
        for body in ({"previous_response_id": odd}, {"input": [{"id": odd}]}):
            assert http.post("/v1/responses", content=json.dumps(body)).status_code == 400


def test_another_caller_is_told_the_same_as_of_an_unknown_id(serve, file):
    server = serve()
    first = respond(server)
    theirs = respond(server, extra_headers=OTHER)
    assert (status(server, theirs, **OTHER), status(server, theirs)) == (200, 404)

    def answers(headers):
        route, http = f"/v1/responses/{first.id}", server.http
        bodies = [
            {"input": "More.", "previous_response_id": first.id},
            {"input": [reference(first.output[0])]},
            {"input": [{"id": responses.input_id(first.id, 0)}]},
        ]
        seen = [http.post("/v1/responses", json=body, headers=headers) for body in bodies]
        seen += [http.get(route + end, headers=headers) for end in ("", "/input_items")]
        return [(one.status_code, one.text) for one in (*seen, http.delete(route, headers=headers))]

    refused = answers(OTHER)
    assert [code for code, _ in refused] == [400, 400, 400, 404, 404, 404]
    assert status(server, first) == 200
    server.openai.responses.delete(first.id)
    assert answers({}) == refused
    assert is_private(file)


def test_the_guards_cover_the_routes(serve):
    server = serve(api_key="k")
    route = f"/v1/responses/{respond(server).id}"
    for method, path in (("GET", route), ("DELETE", route), ("GET", f"{route}/input_items")):
        assert server.http.request(method, path).status_code == 401
        headers = {"x-api-key": "k", "origin": "http://elsewhere.example"}
        assert server.http.request(method, path, headers=headers).status_code == 403


@either_way
def test_nothing_is_written_with_store_false_or_with_storing_off(serve, file, streamed):
    server, off = serve(), serve(response_store=0)
    unstored = respond(server, streamed=streamed, store=False)
    assert not unstored.store and not respond(off, streamed=streamed, store=True).store
    assert status(server, unstored) == 404
    with pytest.raises(openai.BadRequestError, match="whole history") as caught:
        respond(server, previous_response_id=unstored.id)
    assert caught.value.code == "previous_response_not_found" and not file.exists()

    first = respond(server)
    before = file.read_bytes()
    respond(server, "More.", previous_response_id=first.id, store=False)
    assert "Hello." in server.engine.prompt_text() and file.read_bytes() == before


def test_a_chain_outlives_its_start_and_the_last_delete_leaves_no_text(serve, file):
    server = serve()
    first = respond(server, "Swordfish.")
    second = respond(server, "Two.", previous_response_id=first.id)
    server.openai.responses.delete(first.id)
    third = respond(server, "Three.", previous_response_id=second.id)
    assert "Swordfish." in server.engine.prompt_text() and status(server, first) == 404
    assert b"Swordfish" in file.read_bytes()
    for response in (second, third):
        server.openai.responses.delete(response.id)
    assert b"Swordfish" not in file.read_bytes() and rows(file, "nodes") == rows(file, "uses") == 0


def test_old_responses_go_and_their_chains_go_on(serve, file, monkeypatch):
    server = serve()
    first, lone = respond(server, "One."), respond(server, "Swordfish.")
    days_later(monkeypatch, 29)
    second = respond(server, "Two.", previous_response_id=first.id)
    days_later(monkeypatch, 31)
    assert status(server, first) == status(server, lone) == 404
    restarted = serve()
    respond(restarted, "Three.", previous_response_id=second.id)
    assert "One." in restarted.engine.prompt_text() and b"Swordfish" not in file.read_bytes()


def test_at_the_cap_the_oldest_of_the_largest_holder_go(serve, file):
    server = serve(response_store=200_000)
    ours = respond(server)
    bulky = [{"role": "user", "content": "Hi.", "unread": token_hex(20_000)} for _ in range(8)]
    flood = [respond(server, [item], extra_headers=OTHER) for item in bulky]
    assert file.stat().st_size <= 200_000 and status(server, ours) == 200
    assert (status(server, flood[0], **OTHER), status(server, flood[-1], **OTHER)) == (404, 200)

    assert not respond(server, bulky).store and status(server, ours) == 200
    with pytest.raises(openai.InternalServerError, match="--response-store"):
        respond(server, bulky, store=True)


def test_a_history_that_is_resent_is_stored_once_even_if_its_start_changes(serve, file):
    server, history = serve(), [{"type": "note", "text": token_hex(250)} for _ in range(1000)]
    respond(server, history, instructions="Rules. " * 1000)
    before = file.stat().st_size
    for turn in range(20):
        history = [{"role": "user", "content": f"It is {turn} o'clock."}, *history[1:], *HELLO]
        body = {"input": history, "instructions": "Rules. " * 1000}
        last = server.http.post("/v1/responses", json=body).json()
    assert (file.stat().st_size - before) / 20 < 6000 < before / 80
    listed = server.openai.responses.input_items.list(last["id"], order="asc", limit=100)
    texts = [item.to_dict(warnings=False).get("text") for item in listed]
    assert texts == [item.get("text") for item in history]


def test_references_cannot_multiply_a_history_past_the_limit(serve, monkeypatch):
    monkeypatch.setattr(responses, "MAX_HISTORY_BYTES", 1 << 20)
    server = serve()
    first = respond(server, [{"role": "user", "content": "Hi.", "unread": "x" * 100_000}])
    with pytest.raises(openai.BadRequestError, match="limit of 1 MiB"):
        respond(server, [{"id": responses.input_id(first.id, 0)}] * 11)


def test_two_servers_share_a_home(serve):
    servers = [serve(), serve()]
    for server in servers:
        assert server.openai

    def chain(start):
        previous = None
        for turn in range(start, start + 4):
            previous = respond(servers[turn % 2], store=True, previous_response_id=previous).id
        return len(list(servers[0].openai.responses.input_items.list(previous)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chain, range(4))) == [7] * 4


@pytest.mark.parametrize("damage", [(b"SQLite format", b"Some nonsense"), (b"Sword", b"Spear")])
def test_a_damaged_file_is_set_aside_and_no_history_is_made_up(serve, file, damage):
    server = serve()
    first = respond(server, "Swordfish.")
    file.write_bytes(file.read_bytes().replace(*damage))
    with pytest.raises(openai.BadRequestError, match="not found"):
        respond(server, previous_response_id=first.id)
    assert status(server, respond(server)) == 200
    assert damage[1] in file.with_name("responses.damaged.sqlite").read_bytes()


@pytest.mark.parametrize("fault", ["full", "locked", "version", "folder"])
def test_a_fault_fails_only_a_request_that_asked_to_be_stored(serve, file, monkeypatch, fault):
    server, connect = serve(), sqlite3.connect
    first = respond(server)

    def without_room(*args, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA max_page_count = 1")  # which means no more than it has
        return db

    with closing(connect(file)) as other:
        if fault == "full":
            monkeypatch.setattr(sqlite3, "connect", without_room)
        elif fault == "locked":
            monkeypatch.setattr(database, "_LOCK_SECONDS", 0.01)
            other.execute("BEGIN IMMEDIATE")
        elif fault == "version":
            other.execute("PRAGMA user_version = 2")
        else:
            file.unlink()
            file.mkdir()
        body = {"input": "Long. " * 2000}
        whole = server.http.post("/v1/responses", json=body)
        stream = server.http.post("/v1/responses", json=body | {"stream": True})
        assert whole.json()["store"] is False and '"store":true' not in stream.text
        assert list(events(stream.iter_lines()))[-1]["type"] == "response.completed"

        assert server.http.post("/v1/responses", json=body | {"store": True}).status_code == 507
        stream = server.http.post("/v1/responses", json=body | {"store": True, "stream": True})
        assert list(events(stream.iter_lines()))[-1]["type"] == "response.failed"
        assert status(server, first) == (200 if fault in ("full", "locked") else 503)


def test_a_request_for_the_upstream_keeps_its_ids_and_is_not_stored(serve, file):
    with mock_upstream() as upstream:
        http = serve(upstream=upstream.url).http
        body = {"model": "big", "previous_response_id": "resp_9", "input": [{"id": "msg_9"}]}
        assert http.post("/v1/responses", json=body).status_code == 418
        assert http.get("/v1/responses/resp_9").status_code == 404
        assert [json.loads(seen[2]) for seen in upstream.seen] == [body] and not file.exists()


def test_a_stored_image_is_seen_after_a_restart(tmp_path, file):
    path, url = tiny_vision_model(tmp_path, "qwen35")[0], image_part(picture())["image_url"]["url"]
    asked = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    brief = {"temperature": 0, "max_output_tokens": 4}
    with real_server(path) as server:
        first = respond(server, [asked], **brief)
        again = respond(server, previous_response_id=first.id, **brief)
        assert again.usage.input_tokens_details.cached_tokens >= 128
    assert not IMAGE_MARK.search(file.read_bytes().decode(errors="replace"))
    with real_server(path) as server:
        [listed] = server.openai.responses.input_items.list(first.id)
        assert listed.content[0].image_url == url
        chained = respond(server, previous_response_id=first.id, **brief)
        resent = respond(server, [asked, *(i.to_dict() for i in first.output), *HELLO], **brief)
        assert chained.usage.input_tokens == resent.usage.input_tokens > first.usage.input_tokens
