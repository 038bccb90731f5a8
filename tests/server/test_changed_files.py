"""A model's file that changes under a running server."""

import os

import pytest

from tests.support.engines import state_of, until
from tests.support.models import tiny_model
from tests.support.serving import HELLO, cached_tokens, complete, real_server, text_of

PROMPT = "A prompt that is long enough to be worth keeping in the cache. " * 3


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two files of one size, and what each replies."""
    found = []
    for seed in range(2):
        path = tiny_model(tmp_path_factory.mktemp("model"), seed=seed)
        with real_server(path) as server:
            found.append((path.read_bytes(), text_of(complete(server, PROMPT))))
    (old, before), (new, after) = found
    assert len(old) == len(new) and before != after
    return found


@pytest.fixture
def path(tmp_path, versions):
    (tmp_path / "tiny.gguf").write_bytes(versions[0][0])
    return tmp_path / "tiny.gguf"


@pytest.fixture
def server(path, versions):
    with real_server(path, disk=1 << 30, store=path.parent / "saved") as server:
        assert text_of(complete(server, PROMPT)) == versions[0][1]
        yield server


def unload(server):
    server.http.post("/mag/unload")
    until(lambda: state_of(server.engine) == "unloaded")


def overwrite(path, content):
    path.write_bytes(content)


def rename_over(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


def overwrite_keeping_the_time(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite, rename_over, overwrite_keeping_the_time])
def test_a_loaded_model_stays_whole_and_the_next_load_reads_the_new_file(
    server, path, versions, change
):
    change(path, versions[1][0])
    assert text_of(complete(server, PROMPT)) == versions[0][1]
    unload(server)
    response = complete(server, PROMPT)
    assert (text_of(response), cached_tokens(response)) == (versions[1][1], 0)


def test_a_load_command_reads_the_new_file_at_once(server, path, versions):
    rename_over(path, versions[1][0])
    assert server.http.post("/mag/commands", json={"kind": "load"}).status_code == 200
    assert text_of(complete(server, PROMPT)) == versions[1][1]
    until(lambda: server.engine.snapshot.memory.weights < 1.5 * len(versions[1][0]))


@pytest.mark.parametrize("kept", [0.5, 0, None])
def test_a_half_copied_or_deleted_file_fails_requests_only_until_it_is_whole(
    server, path, versions, kept
):
    content, expected = versions[1]
    path.unlink() if kept is None else path.write_bytes(content[: int(kept * len(content))])
    assert text_of(complete(server, PROMPT)) == versions[0][1]
    assert server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 2}).is_success
    unload(server)
    refused = complete(server, PROMPT)
    assert refused.status_code == 503 and "tiny.gguf" in refused.json()["error"]["message"]
    assert server.http.get("/v1/models").status_code == 200
    path.write_bytes(content)
    assert text_of(complete(server, PROMPT)) == expected


def test_another_model_in_its_place_brings_its_own_context_and_template(server, path, tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
    unload(server)
    tiny_model(tmp_path / "other", "qwen35", context=512, template=template).replace(path)
    assert server.http.get("/v1/models").json()["data"][0]["context_length"] == 512
    reply = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens"] < 12
