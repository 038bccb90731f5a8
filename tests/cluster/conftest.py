"""A real front before real replicas, with Ray's part played in this process."""

import asyncio
import pickle
import threading
import zlib
from contextlib import ExitStack, aclosing

import pytest

from mag.cluster.front import Front
from mag.cluster.relay import LOST
from mag.cluster.replica import Replica
from mag.engine import EngineOptions
from mag.server import ServerOptions
from mag.server.errors import ApiError
from mag.server.thread import AppThread
from tests.support.models import tiny_model
from tests.support.serving import Served

OPTIONS = EngineOptions(device="cpu", tune=False, disk=0, draft="off", sessions=4)


def sent(value):
    return pickle.loads(pickle.dumps(value))


class StandIn:
    """`Replicas` without Ray. All that passes is pickled."""

    def __init__(self, model):
        self.model, self.running, self.calls, self.silent = model, {}, [], set()
        self.parts_before_death = None  # of the next response
        self._loop, self._started = asyncio.new_event_loop(), 0
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def add(self, box):
        self._started += 1
        replica = Replica(label := f"r{self._started}", box, OPTIONS)
        self._run(replica.start([str(self.model)]))
        self.running[label] = replica
        return label

    def remove(self, label):
        self._run(self.running.pop(label).stop())

    def close(self):
        for label in list(self.running):
            self.remove(label)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def answer(self, conversation, call):
        self.calls.append((conversation, call))
        replica = list(self.running.values())[zlib.crc32(conversation.encode()) % len(self.running)]
        left, self.parts_before_death = self.parts_before_death, None
        async with aclosing(replica.answer(sent(call))) as parts:
            async for part in parts:
                if left == 0:
                    raise ApiError(503, LOST)
                left = left and left - 1
                yield sent(part)

    async def is_foreign(self, path, model):
        return await next(iter(self.running.values())).is_foreign(path, model)

    def broadcast(self, seconds, method, *arguments):
        return [
            TimeoutError()
            if label in self.silent
            else sent(self._run(getattr(replica, method)(*sent(arguments))))
            for label, replica in list(self.running.items())
        ]

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def replicas(model, own_home):
    """One on the box `east`, and one on `west`."""
    replicas = StandIn(model)
    replicas.add("east")
    replicas.add("west")
    yield replicas
    replicas.close()


@pytest.fixture
def start_front(replicas):
    with ExitStack() as stack:

        def start(**settings):
            front = Front(replicas, options := ServerOptions(port=0, **settings))
            front.engine.wanted = 2
            front.engine.refresh()
            return Served(front, stack.enter_context(AppThread(front.app(), options)).url, stack)

        yield start


@pytest.fixture
def front(start_front):
    return start_front()
