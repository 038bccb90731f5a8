"""Drives a real engine from tests."""

import os
import threading
import time

import numpy as np
import pytest

from mag.engine import Finished, Request, SamplingOptions, Started, Token
from mag.kernels.ir.control import PAGE_TOKENS

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("vulkan", marks=pytest.mark.vulkan(whole=True)),
]
# Seconds; only a hang takes so long. On a GPU, and on Vulkan, a first load compiles its kernels.
_COMPILES = os.environ.get("TRITON_INTERPRET") != "1" or os.environ.get("MAG_TEST_VULKAN")
PATIENCE = 600 if _COMPILES else 60
GREEDY = SamplingOptions(temperature=0)


def words(count, seed=0):
    """Token ids that every tiny model has, and that end no reply."""
    return np.random.default_rng(seed).integers(32, 127, count).tolist()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the engine never got there"
        time.sleep(0.002)
    return result


class Reply:
    """A sink. `on_events(reply)` runs on the engine's thread, so it can act between two steps."""

    def __init__(self, on_events=None):
        self.events, self.handle = [], None
        self._on_events, self._ended = on_events, threading.Event()

    def __call__(self, events):
        assert not self._ended.is_set()
        self.events += events
        if isinstance(events[-1], Finished):
            self._ended.set()
        elif self._on_events:
            self._on_events(self)

    def wait(self):
        assert self._ended.wait(PATIENCE), "the request never finished"
        return self

    @property
    def ended(self):
        return self._ended.is_set()

    @property
    def finished(self):
        return self.wait().events[-1]

    @property
    def cached(self):
        started = [event.cached_tokens for event in self.wait().events if type(event) is Started]
        assert started == [self.finished.usage.cached_tokens], self.finished
        return started[0]

    @property
    def sampled(self):
        return [event for event in self.events if isinstance(event, Token)]

    @property
    def tokens(self):
        return [token.id for token in self.wait().sampled]

    @property
    def text(self):
        return "".join(token.text for token in self.wait().sampled) + self.finished.text


class Script:
    """A constraint that allows one token at a time, and then any."""

    def __init__(self, tokens):
        self.left = list(tokens)

    def mask(self):
        if not self.left:
            return None
        bits = np.zeros(self.left[0] // 32 + 1, np.uint32)
        bits[-1] = 1 << self.left[0] % 32
        return bits.view(np.int32)

    def accept(self, token):
        assert self.left[:1] in ([], [token])
        del self.left[:1]

    def masks_along(self, draft):
        return [Script(self.left[i:]).mask() for i in range(len(draft) + 1)]

    def forced(self):
        return self.left[:15]


def end_of_turn(engine):
    return min(engine.model().tokenizer.stop_ids)


def request(engine, prompt, max_tokens=8, sampling=GREEDY, model=None, **fields):
    return Request(model or engine.model().id, prompt, max_tokens, sampling, **fields)


def send(engine, prompt, max_tokens=8, sampling=GREEDY, *, on_events=None, **fields):
    reply, submitted = Reply(), threading.Event()
    if on_events:
        reply = Reply(lambda reply: submitted.wait() and on_events(reply))
    reply.handle = engine.submit(request(engine, prompt, max_tokens, sampling, **fields), reply)
    submitted.set()
    return reply


def ask(engine, *arguments, **fields):
    return send(engine, *arguments, **fields).wait()


def send_together(engine, prompts, max_tokens=8, sampling=GREEDY, **fields):
    """All reach the engine's thread before its next step, and none waits for the others."""
    return inside(
        engine, lambda: [send(engine, p, max_tokens, sampling, **fields) for p in prompts]
    )


def once_sampled(count, action):
    """An `on_events` that calls `action(reply)` once, when `count` tokens have come."""
    acted = []

    def on_events(reply):
        if len(reply.sampled) >= count and not acted:
            acted.append(action(reply))

    return on_events


def inside(engine, function):
    """Call `function` on the engine's thread, between two steps."""
    outcome, done = [], threading.Event()

    def call():
        try:
            outcome.append((function(), None))
        except BaseException as error:
            outcome.append((None, error))
        done.set()

    engine._core.post(call)
    assert done.wait(PATIENCE)
    result, error = outcome[0]
    if error:
        raise error
    return result


def loaded_of(engine, model=None):
    return engine._core.manager.of(engine.model(model)).loaded


def runner_of(engine, model=None):
    return engine._core.manager.of(engine.model(model)).runner


def state_of(engine, model=None):
    return engine.snapshot.model(engine.model(model).id).state


def _pools(runner):
    return runner.cache.tiers.device


def settle(engine):
    """Wait until nothing runs or moves, and a snapshot says so."""

    def quiet():
        models = engine._core.manager.models.values()
        return all(
            r.state != "unloading"
            and all(seq.paused for seq in r.waiting)
            and (
                r.runner is None or (r.runner.idle and not any(a._spare for a in _pools(r.runner)))
            )
            for r in models
        )

    until(lambda: inside(engine, quiet))
    moment = time.time()
    until(lambda: inside(engine, lambda: engine.snapshot.time > moment))
    return engine.snapshot


def assert_same_logits(warm, cold, bonus=None):
    """Of two replies with `logprobs`, as far as they sampled the same tokens, and one further.

    Unless they are greedy, `bonus(tokens so far)` is what sampling adds to each token's score.
    """
    assert warm.finished.reason == cold.finished.reason == "length", warm.finished
    for at, (ours, theirs) in enumerate(zip(warm.sampled, cold.sampled, strict=True)):
        scores = [[score for _, score in token.alternatives] for token in (ours, theirs)]
        assert scores[0] and scores[0] == pytest.approx(scores[1], abs=0.1)
        if ours.id != theirs.id and bonus:
            added = bonus(cold.tokens[:at])
            lead = theirs.logprob + added[theirs.id] - ours.logprob - added[ours.id]
            assert abs(lead) < 0.1, "they differ, and not at a near tie"
            break
        if ours.id != theirs.id:
            assert ours.id in [token for token, _ in theirs.alternatives[:3]]
            assert scores[1][0] - scores[1][1] < 0.1, "they differ, and not at a near tie"
            break


def assert_as_cold(engine, prompt, warm=None, **fields):
    """Send a prompt, unless it has its reply already, and compare with a run without the cache."""
    warm = warm or ask(engine, prompt, logprobs=5, **fields)
    assert_same_logits(warm, ask(engine, prompt, logprobs=5, reuse_prefix=False))
    return warm


def assert_pages_add_up(engine, model=None):
    """Every item's count of users is explained by the tree and the running sessions."""

    def check():
        if not (runner := runner_of(engine, model)):
            return
        cache = runner.cache
        while cache.evictor.settle():
            runner.admission.due = True
        tiers, nodes = cache.tiers, cache.tree.nodes
        assert {*cache.tree.on_device()} == {n for n in nodes if n.kv.device or n.state.device}
        ends = (n for n in nodes if not (n.pins or any(c.kv.device for c in n.children.values())))
        free = [*(n.state for n in nodes), *(n.kv for n in ends)]
        assert cache.evictor.oldest() == min((c.used for c in free if c.device), default=None)
        expected = {
            tiers.device[0]: [n.kv.device for n in nodes] + [x.pages for x in cache.leases],
            tiers.device[1]: [n.state.device for n in nodes] + [[x.slot] for x in cache.leases],
            tiers.ram[0]: [n.kv.ram for n in nodes],
            tiers.ram[1]: [n.state.ram for n in nodes],
        }
        for allocator, lists in expected.items():
            items = np.array([item for items in lists for item in items], np.intp)
            assert (allocator.users == np.bincount(items, minlength=allocator.pool.capacity)).all()
            assert allocator.used == len(set(items))
            allocator.trim()
            assert allocator.pool._held == set(items)
        pinned = [node for lease in cache.leases for node in lease.node.upward()]
        for node in nodes:
            assert node.pins == pinned.count(node)
            assert node.parent.end == node.start and node.parent.children[node.key] is node
            assert len(node.kv.device) in (0, -(-node.end // PAGE_TOKENS) - node.pages.start)
            assert not node.kv.device or node.parent.kv.device or node.start == 0
        assert len(cache.leases) == len(runner.running)

    inside(engine, check)
