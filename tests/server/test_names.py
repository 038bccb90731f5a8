"""The model that was asked for answers, or none does."""

import logging
from pathlib import Path

import pytest

from mag.agents.discovery import ask_server
from mag.errors import MagError
from mag.library import LocalModel
from tests.support.models import tiny_model
from tests.support.serving import HELLO, ROUTES, complete, real_server
from tests.support.upstream import mock_upstream

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
QWEN = "unsloth/Qwen3.5-0.8B-GGUF"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    first = tiny_model(folder / "only")
    for name in ("a", "b", "Tiny", "spare", "q4", "q8"):
        (folder / f"{name}.gguf").write_bytes(first.read_bytes())
    return folder


@pytest.fixture(scope="module")
def several(folder):
    ids = {"a": SMALL, "b": LARGE, "q4": f"{QWEN}:Q4_K_M", "q8": f"{QWEN}:UD-Q8_K_XL"}
    models = [LocalModel(id, folder / f"{name}.gguf") for name, id in ids.items()]
    with real_server(*models, folder / "Tiny.gguf", folder / "only") as server:
        yield server


@pytest.mark.parametrize(
    ("name", "id"),
    [
        *((name, LARGE) for name in (LARGE, LARGE.upper(), "smollm2-360m", "SmolLM2-360M")),
        *((name, LARGE) for name in ("smollm2-360m-instruct", "b.gguf", "{folder}/b.gguf")),
        *((name, "Tiny") for name in ("tiny", "TINY.gguf", "./Tiny.gguf", "{folder}/tiny.GGUF")),
        ("{folder}/only/../Tiny.gguf", "Tiny"),
        ("anthropic-local/tiny", "Tiny"),
        ("{folder}/only", "tiny-llama"),
        ("qwen3.5-0.8b:q4_k_m", f"{QWEN}:Q4_K_M"),
        (f"{QWEN}:Q8_K_XL", f"{QWEN}:UD-Q8_K_XL"),
        ("", SMALL),
    ],
)
def test_any_name_of_a_served_model_reaches_it(several, folder, name, id):
    name = name.format(folder=folder)
    assert complete(several, model=name, max_tokens=1).json()["model"] == id
    assert ask_server(several.url, None, name or None).model == id


@pytest.mark.parametrize("name", ["gpt-5", "qwen3.5-0.8b", "\0", "x" * 5000])
def test_with_several_models_an_unknown_or_ambiguous_name_gets_404(several, name):
    for path, body in ROUTES.items():
        response = several.http.post(path, json=body | {"model": name})
        assert response.status_code == 404 and "Q4_K_M" in response.json()["error"]["message"]


def test_a_model_that_is_known_and_not_served_gets_404_even_beside_an_upstream(folder, caplog):
    caplog.set_level(logging.INFO)
    known = ["smollm2-360m", LARGE.lower(), "qwen3.5-0.8b:Q8_0", "Qwen3.5-0.8B-Q8_0.gguf"]
    known += ["spare", "spare.gguf", str(folder / "spare.gguf"), str(folder / "only")]
    served = LocalModel(SMALL, folder / "a.gguf")
    with mock_upstream() as upstream, real_server(served, server={"upstream": upstream.url}) as s:
        for name in known:
            error = complete(s, model=name).json()["error"]
            assert error["code"] == "model_not_found" and "is not being served" in error["message"]
            with pytest.raises(MagError, match=SMALL):
                ask_server(s.url, None, name)
        for name in ("smollm2-135m", "a.gguf", "anthropic-local/other"):
            assert complete(s, model=name).json()["model"] == SMALL
        assert not upstream.seen
        s.http.post("/v1/messages", json={"model": "claude-x", "messages": HELLO})
        assert len(upstream.seen) == 1
    assert f"relayed to {upstream.url.removeprefix('http://')}, for 'claude-x'" in caplog.text


def test_a_foreign_name_means_the_only_model(folder, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    with real_server(folder / "a.gguf") as server:
        for name in ("gpt-5", "claude-haiku-4-5", "requests", "missing.gguf"):
            assert complete(server, model=name, max_tokens=1).json()["model"] == "a"


def test_commands_take_the_same_names(several):
    assert several.http.post("/mag/unload", json={"model": "SMOLLM2-360M"}).status_code == 200
    assert several.http.post("/mag/unload", json={"model": "smollm2-1.7b"}).status_code == 404
