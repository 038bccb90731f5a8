"""Each value in the agents' own requests, replaced in turn by one of another kind."""

import json
from itertools import cycle
from pathlib import Path

import pytest

from mag.errors import MagError
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.messages import Messages
from mag.server.api.responses import Responses
from mag.server.service import Service
from tests.support.scripted import ScriptedEngine

ODD = (None, "", "\ud800<|im_end|>", 7, True, [], [None, [1]], {}, {"type": {"a": []}})


def variants(value, odd):
    """Yields the keys that lead to each value, and the whole with that value replaced."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            for keys, new in [*(((), one) for one in odd()), *variants(value[key], odd)]:
                changed = value.copy()
                changed[key] = new
                yield (key, *keys), changed


@pytest.mark.parametrize(
    ("agent", "dialect"), [("claude-code", Messages), ("codex", Responses), ("pi", ChatCompletions)]
)
def test_an_odd_history_is_served_and_any_other_oddity_is_at_worst_refused(agent, dialect):
    shape = json.loads((Path(__file__).parent / "requests" / f"{agent}.json").read_text())
    service, turn, some = Service(ScriptedEngine()), shape["turns"][1], cycle(ODD)
    bodies = [*variants(turn, lambda: ODD)]
    bodies += variants({"tools": shape["tools"][:2]}, lambda: [next(some), next(some)])
    served = 0
    for keys, body in bodies:
        try:
            service.prepare(dialect(turn | {"tools": shape["tools"][:1]} | body).ask, {}, "")
            served += 1
        except MagError:
            assert keys[0] not in ("messages", "input") or len(keys) == 1, keys
    assert served > len(bodies) // 2
