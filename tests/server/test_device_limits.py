"""Limits for one device, through `/mag/limits` and `mag limit`."""

import json

from tests.support.models import tiny_model
from tests.support.processes import mag
from tests.support.serving import real_server

NONE = {"compute": 100, "temperature": None, "power": None, "memory": None}


def test_the_route_sets_and_reads_a_devices_limits(tmp_path):
    with real_server(tiny_model(tmp_path, "llama"), device="cpu,cpu") as server:
        http = server.http
        assert http.post("/mag/limits", json={"power": 300}).json() == NONE | {"power": 300}
        own = http.post("/mag/limits", json={"device": "cpu#2", "compute": 50}).json()
        assert own == NONE | {"power": 300, "compute": 50}
        assert http.get("/mag/limits", params={"device": "cpu#2"}).json() == own
        assert http.get("/mag/limits").json() == NONE | {"power": 300}
        for wrong in ({"device": "cuda:9"}, {"box": "b"}):
            for answer in (
                http.get("/mag/limits", params=wrong),
                http.post("/mag/limits", json=wrong),
            ):
                assert answer.status_code == 400 and "there is no" in answer.text


def test_a_devices_limits_are_set_while_no_server_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    own = mag("limit", "--device", "cpu", "--power", 20, "--json")
    assert json.loads(own.stdout) == NONE | {"power": 20}
    assert mag("limit").stdout.endswith(
        "power        off\nmemory       off\ncpu          power 20 W\n"
    )
    assert "there is no device 'gpu1': the devices are" in mag("limit", "--device", "gpu1").stderr
    assert "--box is for a running cluster" in mag("limit", "--box", "a", "--power", 5).stderr
