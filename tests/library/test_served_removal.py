"""`mag rm` of a model that a server has."""

import httpx

from mag import library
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
