"""Models in config.toml, `mag load` and `mag unload`, through the real command."""

import httpx
import pytest

from mag import LLM, settings
from tests.support.adapters import merged, tiny_adapter
from tests.support.models import tiny_model
from tests.support.pooling import tiny_encoder
from tests.support.processes import mag, record_of, started, wait_for


@pytest.fixture
def tuned(tmp_path, own_home):
    """The adapter of `reviewer`, merged into its base."""
    folder = settings.config_file().parent
    base = tiny_model(folder, "llama", "hf")
    adapter, embedder = tiny_adapter(base, folder / "review"), tiny_encoder(tmp_path / "e")
    settings.config_file().write_text(f"""
        tune = false
        [models.embedder]
        model = "{embedder}"
        [models.coder]
        model = "./{base.name}"
        aliases = ["claude-*"]
        context = 2048
        quantize = "none"
        temperature = 0
        [models.reviewer]
        model = "./{base.name}"
        adapter = "review"
        [models.kept]
        model = "{tiny_model(tmp_path, seed=1)}"
        pin = true
    """)
    return merged(base, adapter, tmp_path / "merged")


def test_serve_has_every_table_and_load_and_unload_wait(tuned, tmp_path):
    with started("serve") as server, httpx.Client(trust_env=False, timeout=60) as http:
        record = record_of(server)

        def command(*words, **options):
            return mag(*words, "--port", record.port, **options)

        def states():
            models = http.get(f"{record.url}/mag/status").json()["models"]
            return {each["id"]: each["state"] for each in models}

        def ask(model):
            body = {"model": model, "prompt": "Once upon a time", "max_tokens": 12}
            return http.post(f"{record.url}/v1/completions", json=body).json()

        wait_for(lambda: states() == dict.fromkeys(("coder", "kept", "embedder"), "ready"))
        listed = http.get(f"{record.url}/v1/models").json()["data"]
        assert [(each["id"], each["context_length"]) for each in listed[:3]] == [
            *(("coder", 2048), ("reviewer", 2048), ("kept", 4096))
        ]
        plain, aliased, adapted = ask(""), ask("claude-opus"), ask("reviewer")
        assert [each["model"] for each in (plain, aliased, adapted)] == ["coder"] * 2 + ["reviewer"]
        assert plain["choices"] == aliased["choices"] != adapted["choices"]
        assert ask("gpt-5")["error"]["code"] == "model_not_found"

        assert "merged is loaded" in command("load", "./merged", cwd=tuned.parent).stderr
        assert states()["merged"] == "ready" and ask("")["model"] == "coder"
        assert "unloaded coder" in command("unload", "reviewer").stderr
        assert states()["coder"] == "unloaded"
        assert "unloaded merged" in command("unload", tuned, "--forget").stderr
        assert "merged" not in states()
        assert command("load", "reviewer", "--default").returncode == 0
        assert (ask("")["model"], ask("")["choices"]) == ("reviewer", adapted["choices"])

        with settings.config_file().open("a") as file:
            file.write(f'[models.late]\nmodel = "{tuned}"\n')
        for words, cause in (
            (("load", "late"), "restart it"),
            (("load", tmp_path / "absent.gguf"), "there is no model"),
            (("unload", "absent"), "no model is named 'absent'"),
        ):
            refused = command(*words)
            assert refused.returncode == 1 and cause in refused.stderr
        assert command("unload").returncode == 0 and set(states().values()) == {"unloaded"}


def test_a_tables_name_is_a_model_for_run_and_in_python(tuned):
    messages = [{"role": "user", "content": "Hello"}]
    with LLM(tuned, quantize="none") as llm:
        expected = llm.chat(messages, max_tokens=8, temperature=0).text
    with LLM("reviewer") as llm:
        assert (llm.model, llm.chat(messages, max_tokens=8).text) == ("reviewer", expected)
    said = [mag("run", name, "Hello", "--max-tokens", 8).stdout for name in ("reviewer", "coder")]
    exact = "--temperature", 0, "--quantize", "none"
    assert said[0] == mag("run", tuned, "Hello", "--max-tokens", 8, *exact).stdout != said[1]
