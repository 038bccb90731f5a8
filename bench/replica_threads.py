"""Whether engines on threads of one process slow each other through the GIL.

    python bench/replica_threads.py

Each engine is the real one, with its own server and streaming clients, on a simulated H100 that
takes real time. The card needs no core, so one engine alone shows what a process of its own gives.
Run it from the repository's root.
"""

import argparse
import asyncio
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from mag.engine import Engine, EngineOptions
from mag.kernels.backends import select
from mag.library import LocalModel
from mag.server import ServerOptions, ServerThread
from tests.support.models import tiny_model
from tests.support.simulated_gpu import GIB, SimulatedGpu

SWITCH_SECONDS = 0.0005  # as in `mag serve`


class TimedGpu(SimulatedGpu):
    """The host's work holds the GIL for as long as it takes, and a wait for the card does not."""

    def __init__(self) -> None:
        self.free, self.free_at, self.busy = 50 * GIB, 0.0, 0.0

    @property
    def now(self) -> float:
        return time.monotonic()

    @now.setter
    def now(self, moment: float) -> None:
        until = time.thread_time() + moment - time.monotonic()
        while time.thread_time() < until:
            pass

    def wait_until(self, moment: float) -> None:
        if (seconds := moment - self.now) > 0:
            time.sleep(seconds)


def read_streams(ports: list[int], sessions: int) -> None:
    """In another process, and with no library: clients take nothing from the server's GIL."""
    body = b'{"messages":[{"role":"user","content":"Go."}],"stream":true,"max_tokens":60000}'
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"

    async def read(port: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write((head % len(body)).encode() + body)
        while (text := await reader.read(1 << 20)) and b"[DONE]" not in text:
            await asyncio.sleep(0.2)
        writer.close()

    async def read_all() -> None:
        await asyncio.gather(*(read(port) for port in ports for _ in range(sessions)))

    asyncio.run(read_all())


def measure(model: LocalModel, count: int, sessions: int, seconds: float) -> tuple[float, ...]:
    """Each engine's tokens a second, the share that its card works, and the cores in use."""
    cards, engines, ports = [TimedGpu() for _ in range(count)], [], []
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.accelerator.empty_cache"))
        clients = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        stack.enter_context(clients).submit(int).result()
        for card in cards:
            options = EngineOptions("cpu", tune=False, draft="off", disk=0, ram=0)
            engines.append(engine := stack.enter_context(Engine(options)))
            engine.add_model(model)
            with mock.patch.object(select, "open_backend", lambda *_, card=card: card):
                engine.load()
            server = ServerThread(engine, ServerOptions(port=0, history=0, response_store=0))
            ports.append(stack.enter_context(server).port)
        reading = clients.submit(read_streams, ports, sessions)

        def look() -> tuple[float, ...]:
            tokens = sum(s.output_tokens for each in engines for s in each.snapshot.sessions)
            return time.monotonic(), tokens, sum(card.busy for card in cards), time.process_time()

        while (
            sum(s.state == "decode" for e in engines for s in e.snapshot.sessions)
            < count * sessions
        ):
            time.sleep(0.2)
        before = look()
        time.sleep(seconds)
        took, tokens, busy, cpu = (late - early for early, late in zip(before, look(), strict=True))
        for engine in engines:
            engine.stop()
        reading.result()
    return tokens / took / count, busy / took / count, cpu / took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sessions", type=int, default=16, help="streams of each engine")
    parser.add_argument("--seconds", type=float, default=8.0)
    given = parser.parse_args()
    sys.setswitchinterval(SWITCH_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        model = LocalModel("m", tiny_model(folder, "qwen35", context=65536))
        print("| Engines in one process | Tok/s of each | Card busy | Cores in use |")
        print("|--:|--:|--:|--:|")
        for count in (1, 2, 4, 8):
            speed, busy, cores = measure(model, count, given.sessions, given.seconds)
            print(f"| {count} | {speed:,.0f} | {busy:.0%} | {cores:.2f} |", flush=True)


if __name__ == "__main__":
    main()
