"""When replicas start and stop. The clock, the processes and the GPUs are stand-ins."""

import threading
from dataclasses import dataclass, replace

import pytest

from mag.engine import EngineOptions, ModelSpec, Snapshot
from mag.engine.commands import Load
from mag.engine.status.snapshot import LayoutStatus, MemoryStatus, ModelStatus, SessionStatus
from mag.errors import MagError
from mag.hardware.core_shares import core_shares
from mag.kernels.backends import select
from mag.library import LocalModel
from mag.replicas import open_engine, scaling
from mag.replicas.places import ReplicaPlace, find_places
from mag.replicas.scaling import IDLE_SECONDS, TICK_SECONDS, Scaler
from tests.support.engines import ask, send, until, words
from tests.support.models import tiny_model
from tests.support.replicas import children, only_on, replicated

GIB = 1 << 30
READY = ModelStatus("m", "ready", weight_bytes=20 * GIB)


@dataclass(frozen=True)
class Card(ReplicaPlace):
    free: int = 80 * GIB

    def free_bytes(self):
        return self.free


class Child:
    def __init__(self, place, model):
        self.place, self.model, self.snapshot = place, model, Snapshot()
        self.draining, self.fault, self.exited, self.heard = False, None, threading.Event(), 0
        self.hung = self.busy = False

    @property
    def ready(self):
        return not (self.draining or self.fault)

    def stop(self):
        if not self.hung:
            self.exited.set()

    def kill(self):
        self.exited.set()


class Box:
    """The first engine, the dispatcher and the clock, as the scaler sees them."""

    def __init__(self, *free, fixed=False):
        self.model = ModelSpec("m", None, 4096, "", "", None, None)
        memory = MemoryStatus(weights=20 * GIB, scratch=GIB, limit=78 * GIB)
        self.snapshot = Snapshot(models=(READY,), memory=memory)
        self.started, self.commands, self.now = [], [], 0.0
        cards = [Card(f"cuda:{i}", f"cuda:{i}", free=size * GIB) for i, size in enumerate(free, 1)]
        self.scaler = Scaler(self, self, cards, self.spawn, fixed=fixed)

    def models(self, task):
        return [self.model]

    def command(self, command):
        self.commands.append(command)

    def busy(self, child):
        return child.busy

    @property
    def children(self):
        return [child for child in self.started if not child.exited.is_set()]

    def spawn(self, place, model):
        self.started.append(Child(place, model))
        return self.started[-1]

    def run(self, seconds, requests=0, others=(), **status):
        """Gives the devices of the replicas that run by then."""
        sessions = (SessionStatus("1", model="m", state="decode"),) * requests
        models = (replace(READY, **status), *others)
        self.snapshot = replace(self.snapshot, sessions=sessions, models=models)
        for _ in range(int(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            for child in self.children:
                child.heard += not child.hung
            self.scaler.tick(self.now)
        return [child.place.device for child in self.children]


def test_replicas_come_with_lasting_load_and_go_when_idle():
    box = Box(80, 80, 80)
    assert box.run(60, requests=2) == []
    assert box.run(60) == box.run(1, requests=5) == []
    assert box.run(30, requests=4) == ["cuda:1"]
    assert box.run(10, requests=30) == ["cuda:1", "cuda:2", "cuda:3"]
    box.children[1].busy = True
    assert box.run(IDLE_SECONDS + 5, requests=1) == ["cuda:2"]


def test_a_model_that_nearly_fills_its_card_gets_a_replica_on_another_like_it():
    box = Box(78)
    box.snapshot = replace(box.snapshot, memory=MemoryStatus(weights=77 * GIB, limit=78 * GIB))
    assert box.run(30, requests=30, weight_bytes=77 * GIB) == ["cuda:1"]


def test_a_gpu_that_another_program_fills_is_left_alone():
    assert Box(22, 24, 5).run(30, requests=30) == ["cuda:2"]


@pytest.mark.parametrize(
    "other",
    [
        ModelStatus("big", "ready", layout=LayoutStatus((), 1)),
        ModelStatus("big", weight_bytes=77 * GIB),
    ],
)
def test_a_model_that_is_split_gets_all_gpus(other):
    box, large = Box(80), {"others": [other]}
    assert box.run(30, requests=30, **large) == []
    assert box.run(5, requests=30) == ["cuda:1"]
    box.children[0].busy = True
    assert box.run(5, requests=30, **large) == ["cuda:1"] and box.children[0].draining
    box.children[0].busy = False
    assert box.run(1, requests=30, **large) == []


def test_a_replica_that_keeps_failing_is_tried_ever_more_seldom():
    box = Box(80, fixed=True)
    for _ in range(600):
        box.run(1)
        for child in box.children:
            child.fault = "out of memory"
    assert 5 <= len(box.started) <= 7 and box.scaler.settled


def test_a_replica_that_hangs_is_killed_and_comes_back():
    box = Box(80, fixed=True)
    box.run(1)
    box.children[0].hung = box.children[0].busy = True
    box.run(60)
    assert len(box.started) == 1
    assert box.run(70) == ["cuda:1"] and len(box.started) == 2


def test_a_fixed_count_needs_no_load_but_follows_the_model():
    box = Box(80, 80, fixed=True)
    assert box.run(5, state="loading") == []
    assert box.run(3000) == ["cuda:1", "cuda:2"]
    box.scaler.unload([box.model])
    assert box.run(5) == []
    box.scaler.wanted(box.model)
    assert box.run(5) == ["cuda:1", "cuda:2"]
    assert box.run(1000, state="unloaded") == []


def test_the_first_replica_loads_again_when_the_others_are_crowded():
    box = Box(80, 80)
    box.run(30, requests=3)
    assert box.run(10, requests=9, state="unloaded") == ["cuda:1"]
    assert box.commands[0] == Load("m", default=False)


def test_load_starts_a_real_replica_and_one_that_cannot_start_costs_no_request(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(scaling, "LOAD_SECONDS", TICK_SECONDS)
    with replicated(3, fixed=False, store=tmp_path / "store") as engine:
        engine._scaler._slots[0].place = ReplicaPlace("cuda:99", "cuda:99")
        engine.add_model(LocalModel("m", tiny_model(tmp_path, context=65536)))
        crowd = [send(engine, words(9, i), 60_000) for i in range(3)]
        until(lambda: "the replica on cuda:99 has failed" in caplog.text and children(engine))
        assert not any(reply.ended for reply in crowd)
        assert ask(engine, prompt := words(500)).finished.reason == "length"
        (child,) = children(engine)
        assert child.snapshot.totals.requests == 1
        for reply in crowd:
            reply.handle.cancel()
        monkeypatch.setattr(scaling, "IDLE_SECONDS", 0)
        until(child.exited.is_set)
        with only_on(engine, 0):
            assert ask(engine, prompt).cached == 499


def test_replicas_need_no_flag_on_several_gpus_and_one_device_has_a_plain_engine(monkeypatch):
    def devices(*given):
        return [place.device for place in find_places(*given)]

    monkeypatch.setattr(select, "usable_devices", lambda: ["cuda:2", "cuda:0", "cuda:1"])
    assert devices("auto", None) == ["cuda:2", "cuda:0", "cuda:1"]
    assert devices("auto", 2) == ["cuda:2", "cuda:0"]
    assert devices("auto", 1) == devices("cuda:0", None) == devices("cuda:0,cuda:1", None) == []
    with pytest.raises(MagError, match="4 replicas need a GPU each, and this machine has 3"):
        devices("auto", 4)
    with pytest.raises(MagError, match="needs --device auto or cpu"):
        devices("cuda:0,cuda:1", 2)
    monkeypatch.setattr(select, "usable_devices", lambda: ["cuda:0"])
    assert type(open_engine(EngineOptions(), None)).__name__ == "Engine"


def test_shares_of_the_cpu_are_equal_and_keep_a_cores_threads_together(tmp_path):
    for cpu in range(10):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 5},{cpu % 5 + 5}")
    allowed = frozenset(range(10))
    assert core_shares(2, tmp_path, allowed) == [{0, 1, 5, 6}, {2, 3, 7, 8}]
    assert core_shares(6, tmp_path, allowed) == []
