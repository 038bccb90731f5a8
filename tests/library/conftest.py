import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from mag.library import client
from tests.support.convert import write_gguf
from tests.support.hub import Hub
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """For this process and for those that it starts, with an empty home and cache."""
    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.carry_on.set()
        hub.shutdown()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that the hub's client would have slept. Small files come in many chunks."""
    waits = []
    for module in (file_download, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": waits.append}))
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    client._set_up()
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    return waits


@pytest.fixture
def quants(tmp_path, hub):
    folder = tmp_path / "quants"
    tiny_model(folder, seed=1).rename(folder / "m-UD-Q4_K_XL.gguf")
    tiny_model(folder, seed=2).rename(folder / "m-Q6_K.gguf")
    tiny_model(folder / "Q8_0", shard_tensors=12)
    for shard in list((folder / "Q8_0").iterdir()):
        shard.rename(shard.with_name(shard.name.replace("tiny-llama", "m-Q8_0")))
    tiny_model(folder, seed=3).rename(folder / "mtp-m-Q4_K_M.gguf")
    write_gguf(folder / "mmproj-F16.gguf", {"general.architecture": "clip"})
    hub.publish("org/m-GGUF", folder)
    return folder
