"""Limits for one device, through `/mag/limits` and `mag limit`."""

import json

from mag.kernels.backends import select
from mag.kernels.backends.select import open_backend
from tests.support.cards import Rig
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


def test_status_metrics_and_limits_name_a_card_as_its_backend_does(tmp_path, monkeypatch):
    rig = Rig(tmp_path / "root", monkeypatch)
    rig.amd(110000, files={"hwmon/hwmon3/temp1_input": 61000})
    rig.offer("Radeon RX 7900 XTX", "0000:c3:00.0", gib=24)
    monkeypatch.setattr(select, "open_backend", lambda _, how: open_backend("cpu", how))
    with real_server(tiny_model(tmp_path, "llama"), device="auto") as server:
        machine = server.http.get("/mag/status").json()["machine"]
        assert [gpu["device"] for gpu in machine["gpus"]] == ["vulkan:0"]
        assert machine["passed_over"] == []
        assert 'celsius{device="vulkan:0"} 61.0' in server.http.get("/metrics").text
        own = server.http.post("/mag/limits", json={"device": "vulkan", "power": 200}).json()
        assert own == NONE | {"power": 200}


def test_a_devices_limits_are_set_while_no_server_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    own = mag("limit", "--device", "cpu", "--power", 20, "--json")
    assert json.loads(own.stdout) == NONE | {"power": 20}
    assert mag("limit").stdout.endswith(
        "power        off\nmemory       off\ncpu          power 20 W\n"
    )
    assert "there is no device 'gpu1': the devices are" in mag("limit", "--device", "gpu1").stderr
    assert "--box is for a running cluster" in mag("limit", "--box", "a", "--power", 5).stderr
