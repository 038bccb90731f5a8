"""Each family's windows and recurrent state come back from the prefix cache as they were."""

import pytest

from mag.engine import Engine, EngineOptions
from mag.library import LocalModel
from tests.support.engines import DEVICES, ask, assert_as_cold, assert_pages_add_up, words
from tests.support.models import realistic_routing, tiny_model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma4", "gemma4moe", "nemotron_h_moe", "lfm2moe", "qwen4exp"])
def test_warm_equals_cold(tmp_path, family, device):
    # Under a budget of 96, a block that float16 tips over moves a log-probability by 0.17. Under
    # this one it is 0.07, and a prefix that came back without the indexer's keys moves it by 0.17.
    budget = {"indexer_budget": 320} if family == "qwen4exp" else {}
    path = tiny_model(tmp_path, family, settings=realistic_routing(family) | budget)
    options = {"tune": False, "activations": "f16", "kv": "f16", "store": tmp_path / "prefixes"}
    engine, first = Engine(EngineOptions(device, sessions=2, **options)), words(450)
    engine.add_model(LocalModel(family, path))
    with engine:
        history = first + ask(engine, first, 20, resume_points=[230]).tokens
        assert assert_as_cold(engine, history + words(70, 1)).cached == len(history) - 1
        assert assert_as_cold(engine, first).cached == len(first) - 1
        assert assert_as_cold(engine, first[:300] + words(40, 2)).cached == 230
        assert assert_as_cold(engine, first[:100]).cached == 0  # long since out of the window
        assert_pages_add_up(engine)
