import threading
import time
from types import SimpleNamespace

from mag.engine.governor.governor import Governor


def test_stopping_waits_for_the_reading_under_way():
    governor, reading, readers = Governor(None, None), threading.Event(), []

    def slow_snapshot():
        readers.append(threading.current_thread())
        reading.set()
        time.sleep(0.2)
        return SimpleNamespace(device=None)

    governor.start(slow_snapshot)
    assert reading.wait(60)
    governor.stop()
    assert not readers[0].is_alive()
