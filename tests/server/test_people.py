"""One person's key reaches nothing of another's, on any route of a real engine's server."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken

from mag.engine import Engine, EngineOptions
from mag.engine.commands import Pause
from mag.library import LocalModel
from mag.server import ServerOptions, ServerThread, create_app
from mag.server.app import PREFIXES
from mag.server.control.ollama_models import REFUSED
from mag.tui.host import Host
from mag.tui.routes import routes
from tests.support.engines import runner_of, until
from tests.support.models import VOCABULARY, byte_tokenizer, tiny_model
from tests.support.people import add_person, bearer, remove_person
from tests.support.pooling import tiny_encoder
from tests.support.serving import Served, cached_tokens, real_server
from tests.support.vision import picture, tiny_vision_model, user

pytestmark = pytest.mark.usefixtures("own_home")

TEXT = "The same words, from two people, are the first one's secret. " * 2
SAID = [{"role": "user", "content": TEXT}]
SHORT = {"options": {"num_predict": 2}, "stream": False}
# Each route is in one of these three, or else must answer a person's key with 403.
GENERATING = {
    "/v1/chat/completions": {"messages": SAID, "max_tokens": 2},
    "/v1/completions": {"prompt": TEXT, "max_tokens": 2},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 16},
    "/v1/messages": {"messages": SAID, "max_tokens": 2},
    "/infill": {"input_prefix": TEXT, "input_suffix": "", "n_predict": 2},
    "/api/chat": {"model": "chat", "messages": SAID, **SHORT},
    "/api/generate": {"model": "chat", "prompt": TEXT, **SHORT},
}
POOLING = {
    "/v1/embeddings": {"input": "cat"},
    "/api/embed": {"model": "embedder", "input": "cat"},
    "/api/embeddings": {"model": "embedder", "prompt": "cat"},
    **{f"{at}/rerank": {"query": "cat", "documents": ["dog"]} for at in ("", "/v1", "/v2")},
}
OTHERS = {
    "/v1/messages/count_tokens": {"messages": SAID},
    "/tokenize": {"content": TEXT},
    "/detokenize": {"tokens": [65]},
    "/api/show": {"model": "chat"},
    **dict.fromkeys(["/", "/health", "/v1/models", "/v1/models/{name}"]),
    **dict.fromkeys(f"/api/{path}" for path in ("version", "tags", "ps", *REFUSED)),
    **dict.fromkeys(["/v1/responses/{id}", "/v1/responses/{id}/input_items"]),
    **dict.fromkeys(["/metrics", "/mag/status", "/mag/usage", "/mag/commands"]),
}
HERS = {"x-mag-agent": "her-agent", "x-mag-session": "her-session"}
SECRETS = ("alice", "swordfish", *HERS.values())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    chat = tiny_model(folder, "llama", "hf", settings={"vocab_size": VOCABULARY + 3})
    backend = byte_tokenizer()
    marks = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    backend.add_special_tokens([AddedToken(text) for text in marks])
    backend.save(str(chat / "tokenizer.json"))
    return [
        LocalModel("chat", chat),
        LocalModel("embedder", tiny_encoder(folder / "embedder")),
        LocalModel("reranker", tiny_encoder(folder / "reranker", scores=True)),
    ]


@pytest.fixture
def box(models, own_home):
    """Every route that `mag serve` has, after Alice has stored a response."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(Engine(EngineOptions("cpu", tune=False, disk=0, sessions=4)))
        for model in models:
            engine.add_model(model)
        more = routes(stack.enter_context(contextlib.closing(Host(engine))))
        server = stack.enter_context(ServerThread(engine, ServerOptions(port=0), more))
        http, alice = Served(engine, server.url, stack).http, bearer(add_person("alice")) | HERS
        body = {"input": "swordfish", "max_output_tokens": 16, "store": True}
        stored = http.post("/v1/responses", json=body, headers=alice).json()
        table = create_app(engine, more=more).routes
        yield SimpleNamespace(engine=engine, http=http, alice=alice, stored=stored, routes=table)


def unprefixed(route):
    prefix = max((each for each in PREFIXES if route.path_format.startswith(f"{each}/")), key=len)
    return route.path_format.removeprefix(prefix)


def sessions_of(box, name):
    return [session for session in box.engine.snapshot.sessions if session.person == name]


@contextlib.contextmanager
def held_request(box):
    """Alice's next turn, which waits in her paused session. Gives its id and its future."""
    [session] = sessions_of(box, "alice")
    box.engine.command(Pause(session.id))
    body = {"input": "swordfish", "max_output_tokens": 16}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(box.http.post, "/v1/responses", json=body, headers=box.alice)
        until(lambda: [(s.turn, s.state) for s in sessions_of(box, "alice")] == [(2, "paused")])
        try:
            yield session.id, reply
        finally:
            steer(box, box.alice, "resume", session.id)


def steer(box, headers, kind, session):
    return box.http.post("/mag/commands", json={"kind": kind, "session": session}, headers=headers)


def test_no_route_shows_or_touches_anothers_work(box):
    bob, known = bearer(add_person("bob")) | {"x-mag-agent": "his"}, GENERATING | POOLING | OTHERS
    assert {unprefixed(route) for route in box.routes} >= set(known)
    with held_request(box) as (session, reply):
        cancel = {"kind": "cancel", "session": session}
        for route in box.routes:
            path = route.path_format.format(id=box.stored["id"], name="chat", digest="0")
            body = known.get(unprefixed(route))
            for method, query in itertools.product(route.methods, ["", "?requests=9&person=alice"]):
                response = box.http.request(method, path + query, json=body or cancel, headers=bob)
                assert not [word for word in SECRETS if word in response.text], (method, path)
                if unprefixed(route) not in known:
                    assert response.status_code == 403, f"is {path} safe for people? Then list it"
                elif "{id}" in route.path_format:
                    assert response.status_code == 404, (method, path)
                elif body or (method == "GET" and "POST" not in route.methods):
                    assert response.status_code == 200, (path, response.text)
        assert not reply.done()
    assert reply.result().status_code == 200
    for path in ("/mag/status", "/metrics", "/mag/usage", "/mag/usage?requests=999"):
        hers, owners = box.http.get(path, headers=box.alice).text, box.http.get(path).text
        assert "her-agent" in hers and "bob" not in hers, path
        assert "her-agent" in owners and "bob" in owners, path
    items = box.http.get(f"/v1/responses/{box.stored['id']}/input_items", headers=box.alice)
    assert "swordfish" in items.text


def test_no_route_gives_a_cache_hit_on_anothers_text_and_each_names_its_person(box):
    for number, (path, body) in enumerate((GENERATING | POOLING).items()):
        name = f"person{number}"
        other = bearer(add_person(name))
        for headers in (box.alice, {}, other, other):
            assert box.http.post(path, json=body, headers=headers).status_code == 200, path
        records = box.http.get("/mag/usage?requests=9", headers=other).json()
        assert [record["person"] for record in records] == [name, name], path
        first, second = sorted(record["cached_tokens"] for record in records)
        assert first == 0 and (second > 0) == (path in GENERATING), path


def test_anothers_session_is_as_one_that_does_not_exist_and_ones_own_obeys(box):
    bob = bearer(add_person("bob"))
    with held_request(box) as (session, reply):
        for kind in ("pause", "resume", "cancel"):
            real, unreal = (steer(box, bob, kind, each) for each in (session, "777"))
            assert (real.status_code, real.text) == (400, unreal.text.replace("777", session))
        assert steer(box, box.alice, "cancel", session).status_code == 200
        assert reply.result().status_code == 499


def test_a_person_may_not_steer_the_engine(box):
    for kind in ("load", "unload", "tune", "release", "limit", "measure"):
        response = box.http.post("/mag/commands", json={"kind": kind}, headers=box.alice)
        assert response.status_code == 403 and "owner" in response.text
    unload = {"model": "chat", "keep_alive": 0}
    assert box.http.post("/api/generate", json=unload, headers=box.alice).status_code == 403


def test_nobody_goes_on_from_anothers_response_not_even_under_the_same_name(box):
    body = {"previous_response_id": box.stored["id"], "input": "More.", "max_output_tokens": 16}
    item = {"input": [{"type": "item_reference", "id": box.stored["output"][0]["id"]}]}
    assert box.http.post("/v1/responses", json=body, headers=box.alice).status_code == 200
    remove_person("alice")
    for other in (bearer(add_person("alice")), bearer(add_person("bob"))):
        for each in (body, item):
            response = box.http.post("/v1/responses", json=each, headers=other)
            assert response.is_client_error and "stored" in response.text
        for path in ("/mag/status", "/metrics", "/mag/usage", "/mag/usage?requests=9"):
            assert "her-agent" not in box.http.get(path, headers=other).text
        again = {"input": "swordfish", "max_output_tokens": 16}
        usage = box.http.post("/v1/responses", json=again, headers=other | HERS).json()["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] == 0


def test_past_a_persons_limit_a_request_gets_429(box):
    remove_person("alice")
    box.alice = bearer(add_person("carol", max_requests=1)) | HERS
    box.http.post("/v1/completions", json=GENERATING["/v1/completions"], headers=box.alice)
    [session] = sessions_of(box, "carol")
    assert steer(box, box.alice, "pause", session.id).status_code == 200

    def post(path, headers=box.alice):
        return box.http.post(path, json=(GENERATING | POOLING)[path], headers=headers)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(post, "/v1/completions")
        until(lambda: sessions_of(box, "carol")[0].turn == 2)
        refused = [post(path) for path in GENERATING | POOLING]
        owners = post("/v1/embeddings", {})
        steer(box, box.alice, "resume", session.id)
    assert {response.status_code for response in refused} == {429}
    assert all("carol's key is 1 at once" in response.text for response in refused)
    assert owners.status_code == post("/v1/embeddings").status_code == 200


def test_sharing_covers_the_cache_from_then_on_and_nothing_else(models, tmp_path):
    alice, bob = bearer(add_person("alice")) | HERS, bearer(add_person("bob"))
    options = {"disk": 1 << 30, "store": tmp_path / "saved"}

    def cached(server, headers):
        body = GENERATING["/v1/completions"]
        return cached_tokens(server.http.post("/v1/completions", json=body, headers=headers))

    with real_server(models[0], **options) as server:
        assert cached(server, alice) == cached(server, {}) == 0
    with real_server(models[0], server={"share_cache": True}, **options) as server:
        hits = [cached(server, each) for each in (bob, alice, {})]
        assert hits == [0, len(TEXT) - 1, len(TEXT) - 1]
        stored = server.http.post("/v1/responses", json=GENERATING["/v1/responses"], headers=alice)
        path = f"/v1/responses/{stored.json()['id']}"
        assert server.http.get(path, headers=alice).status_code == 200
        assert server.http.get(path, headers=bob).status_code == 404
        assert "her-agent" not in server.http.get("/mag/status", headers=bob).text
    with real_server(models[0], **options) as server:
        assert [cached(server, each) for each in (bob, alice)] == [0, len(TEXT) - 1]


def test_an_image_is_encoded_again_for_another_person(tmp_path):
    alice, bob = bearer(add_person("alice")), bearer(add_person("bob"))
    with real_server(tiny_vision_model(tmp_path, "smolvlm")[0]) as server:
        counts = []
        for headers, words in ((alice, "One "), (alice, "Two "), (bob, "One ")):
            body = {"messages": [user(words, picture(seed=1))], "max_tokens": 1}
            assert server.http.post("/v1/chat/completions", json=body, headers=headers).is_success
            counts.append(runner_of(server.engine).vision.encoded)
    assert counts == [1, 1, 2]


def test_a_prewarm_is_its_persons(serve):
    alice, server = bearer(add_person("alice")), serve("Hm.</think>Hi.")
    server.http.post("/v1/chat/completions", json={"messages": SAID}, headers=alice)
    [request], [prewarm] = server.engine.requests, until(lambda: server.engine.prewarmed)
    assert prewarm.person.name == "alice" and prewarm.cache_salt == request.cache_salt != ""
