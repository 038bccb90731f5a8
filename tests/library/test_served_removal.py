"""`mag rm` of a model that a server has."""

import httpx

from mag import library, settings
from tests.support.processes import Terminal, mag, record_of, started

MODEL, OTHER = "org/m-GGUF:Q6_K", "org/m-GGUF:Q8_0"


def test_rm_asks_before_it_removes_a_served_model_and_no_other(quants):
    for name in (MODEL, OTHER):
        library.resolve(name)
    with started("serve", MODEL, "--port", 0, "--device", "cpu", "--no-tune") as server:
        url = record_of(server).url
        assert mag("rm", OTHER).returncode == 0
        refused = mag("rm", MODEL, input="")
        assert refused.returncode == 1 and f"is served at {url}" in refused.stderr
        for answer, left in (("\n", [MODEL]), ("y\n", [])):
            with Terminal("rm", MODEL) as terminal:
                terminal.expect("Remove it?")
                terminal.press(answer)
                assert (terminal.wait() == 0) == (not left)
            served = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]
            assert [each["id"] for each in served] == [m.id for m in library.installed()] == left


def test_a_tables_name_is_a_model_for_pull_and_rm_and_for_a_typo(quants):
    settings.config_file().parent.mkdir(parents=True, exist_ok=True)
    settings.config_file().write_text(f"""
        [models.writer]
        model = "{MODEL}"
        [models.reviewer]
        model = "writer"
        adapter = "review"
    """)
    for typo in (["pull", "writr"], ["run", "writr", "Hi"]):
        assert mag(*typo).stderr == "mag: there is no model 'writr': did you mean writer?\n"
    assert f"{MODEL} is ready" in mag("pull", "writer").stderr
    assert f"`mag rm {MODEL}` removes its base" in mag("rm", "reviewer").stderr
    assert [model.id for model in library.installed()] == [MODEL]
    assert mag("rm", "writer").stdout.startswith(f"removed {MODEL}, ")
    assert library.installed() == []
