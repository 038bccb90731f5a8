"""Whatever happens, in whatever order, replies are right and every page is accounted for."""

import random
import threading

import pytest

from mag.engine.commands import Pause, Release, Resume, Unload
from tests.support.engines import (
    PATIENCE,
    ask,
    assert_pages_add_up,
    inside,
    loaded_of,
    request,
    send,
    settle,
    words,
)


class Agents:
    """Acts on the engine's thread, a random number of turns of its loop apart."""

    def __init__(self, engine, seed):
        self.engine, self.random = engine, random.Random(seed)
        self.sent = []  # prompts and their replies
        self.done = threading.Event()

    def act(self, left, wait=0):
        actions = [self.submit, self.extend, self.fork, self.cancel, self.prewarm]
        actions += [self.pause, self.resume, self.evict, self.unload]
        if not wait:
            action = self.random.choices(actions, [3, 6, 6, 3, 1, 2, 2, 1.5, 0.3])[0]
            (action if self.sent else self.submit)()
        if left:
            turns = wait - 1 if wait else self.random.randrange(25)
            self._next = lambda: self.act(left - (not wait), turns)
        else:
            self._next = self.done.set

    def run(self, count, monkeypatch):
        idle_tasks = self.engine._core.idle_tasks
        advance, self._next = idle_tasks.advance, lambda: self.act(count)
        monkeypatch.setattr(idle_tasks, "advance", lambda: (self._next(), advance(), True)[-1])
        assert self.done.wait(PATIENCE), self.engine.snapshot.error
        monkeypatch.setattr(idle_tasks, "advance", advance)

    def submit(self, opening=()):
        prompt = [*opening, *self._more()][:900]
        fields = {
            "session": self.random.choice(["", "a", "b", "c"]),
            "resume_points": (self.random.randrange(len(prompt) + 1),),
            "logprobs": 3,
        }
        self.sent.append((prompt, send(self.engine, prompt, self.random.randint(1, 70), **fields)))

    def extend(self):
        self.submit(self._history())

    def fork(self):
        history = self._history()
        self.submit(history[: self.random.randint(0, len(history))])

    def cancel(self):
        self.random.choice(self.sent[-3:])[1].handle.cancel()

    def prewarm(self):
        self.engine.prewarm(request(self.engine, self._history() + self._more()))

    def pause(self):
        for session in self.engine.snapshot.sessions[-1:]:
            self.engine.command(Pause(session.id))

    def resume(self):
        for session in self.engine.snapshot.sessions:
            self.engine.command(Resume(session.id))

    def evict(self):
        self.engine.command(Release())

    def unload(self):
        self.engine.command(Unload())

    def _history(self):
        prompt, reply = self.random.choice(self.sent[-8:])
        return prompt + [token.id for token in reply.sampled]

    def _more(self):
        return words(self.random.choice([1, 2, 63, 64, 65, 150, 300]), self.random.randrange(3))


TIERS = {
    "all tiers": {"ram": 200_000, "disk": 1_500_000},
    "disk": {"ram": 0},
    "ram": {"ram": 300_000, "disk": 0},
    "drafts": {"ram": 200_000, "draft": "suffix"},
}


@pytest.mark.parametrize(("seed", "tiers"), list(enumerate(TIERS)))
@pytest.mark.usefixtures("eager")
def test_any_order_of_events(cramped, serve, family, device, tiers, seed, monkeypatch):
    options = TIERS[tiers] | {"sessions": 3}
    engine = (
        cramped(family, 2000, **options) if device == "cpu" else serve(family, device, **options)
    )
    agents = Agents(engine, seed)
    agents.run(80, monkeypatch)
    assert_pages_add_up(engine)
    inside(engine, agents.resume)
    assert {reply.finished.reason for _, reply in agents.sent} <= {"length", "cancelled", "stop"}
    assert sum(reply.finished.usage.cached_tokens > 0 for _, reply in agents.sent) > 10
    for prompt, reply in agents.sent:
        if reply.sampled:
            cold = ask(engine, prompt + reply.tokens[:-1], 1, logprobs=3, reuse_prefix=False)
            assert cold.sampled[0].logprob == pytest.approx(reply.sampled[-1].logprob, abs=0.1)
    settle(engine)
    assert_pages_add_up(engine)
    engine.command(Release())
    memory, loaded = settle(engine).memory, loaded_of(engine)
    assert (memory.own, memory.shared, memory.evictable, loaded.pooled_bytes) == (0, 0, 0, 0)
    assert engine.snapshot.error is None
    assert bool(engine.snapshot.totals.accepted_tokens) == (tiers == "drafts")
