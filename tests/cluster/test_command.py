"""What `mag serve --cluster` refuses before it imports Ray."""

import importlib.util

import pytest

from mag import settings
from mag.cli import cluster
from mag.errors import MagError


@pytest.mark.parametrize(
    ("names", "device", "words"),
    [
        (["a/b"], "auto", r"^--cluster needs Ray Serve: .* mag-engine\[cluster\]$"),
        ([], "auto", "name the model"),
        (["a/b"], "cuda:1", "Ray gives each replica its device"),
    ],
)
def test_it_says_what_is_missing(names, device, words, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(MagError, match=words):
        cluster.serve(settings.Settings(device=device), "local", names, unseen=False)


@pytest.mark.parametrize("address", ["head", "ray://head:10001", "http://head:8265", "auto"])
def test_an_address_is_a_host_and_a_port(address):
    with pytest.raises(settings.SettingError, match="address with its port"):
        settings.load({"cluster": address})
