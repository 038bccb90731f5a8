"""A chat model and an embedding model, through the real command."""

import httpx

from tests.support.pooling import tiny_encoder
from tests.support.processes import Terminal, mag, record_of, started, wait_for


def test_serve_loads_both_and_the_chat_model_is_the_default(model, tmp_path):
    with started("serve", tiny_encoder(tmp_path / "embedder"), model, "--no-tune") as server:
        record = record_of(server)

        def ready():
            models = httpx.get(f"{record.url}/mag/status", trust_env=False).json()["models"]
            return [each["state"] for each in models] == ["ready"] * 2 and models

        shown = [(each["id"], each["task"], each["default"]) for each in wait_for(ready)]
        assert shown == [("tiny-llama", "generate", True), ("embedder", "embed", False)]
        for path, body, answers in (
            ("embeddings", {"model": "text-embedding-3-small", "input": "x"}, "embedder"),
            ("completions", {"model": "gpt-5", "prompt": "x", "max_tokens": 2}, "tiny-llama"),
        ):
            reply = httpx.post(f"{record.url}/v1/{path}", json=body, trust_env=False, timeout=60)
            assert reply.json()["model"] == answers
        assert "embeds" in mag("status", "--port", record.port).stdout


def test_commands_that_chat_refuse_an_embedding_model(tmp_path):
    result = mag("run", tiny_encoder(tmp_path / "embedder"), "Hello")
    assert result.returncode == 1 and "is an embedding model" in result.stderr


def test_the_workbench_shows_an_embedding_model_by_itself(tmp_path, own_home):
    with Terminal(tiny_encoder(tmp_path / "embedder")) as terminal:
        terminal.expect("/v1/embeddings")
        terminal.press("3")
        terminal.expect("no model to tune")
        terminal.press("5")
        terminal.expect("never the default")
        terminal.press("q")
        terminal.expect("Stop it")
        terminal.press("s")
        assert terminal.wait() == 0
