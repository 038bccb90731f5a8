import pytest

from mag.errors import MagError
from tests.support.serving import HELLO
from tests.support.upstream import ANSWER, mock_upstream


@pytest.fixture
def upstream():
    with mock_upstream() as server:
        yield server


def test_a_request_for_another_model_is_relayed_unchanged(serve, upstream):
    server = serve(upstream=f"{upstream.url}/v1/", api_key="ours")
    content = b'{ "model":"big",  "messages": 5 }'
    headers = {"x-api-key": "ours", "authorization": "Bearer theirs", "anthropic-beta": "b"}
    path = "/inference/anthropic/v1/messages?beta=true"
    response = server.http.post(path, content=content, headers=headers)
    assert (response.status_code, response.content) == (418, ANSWER)
    assert response.headers["request-id"] == "r1"
    [(path, headers, body)] = upstream.seen
    assert (path, body, headers["anthropic-beta"]) == ("/v1/messages?beta=true", content, "b")
    assert (headers["authorization"], headers["x-api-key"]) == ("Bearer theirs", None)


def test_mags_own_models_stay_here(serve, upstream):
    http = serve(upstream=upstream.url).http
    for fields in ({"model": "mag-model"}, {"model": "anthropic-local/mag-model"}, {}):
        assert http.post("/v1/messages", json={"messages": HELLO} | fields).status_code == 200
    assert not upstream.seen


def test_an_upstream_that_is_down_gets_502(serve, upstream):
    http = serve(upstream=upstream.url).http
    upstream.shutdown()
    upstream.server_close()
    response = http.post("/v1/responses", json={"model": "big"})
    assert response.status_code == 502 and "127.0.0.1" in response.json()["error"]["message"]


def test_an_upstream_must_be_a_url(serve):
    with pytest.raises(MagError, match="--upstream"):
        serve(upstream="somewhere")
