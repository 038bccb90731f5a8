#!/usr/bin/env python3
"""Measure what agents cost in memory and in waiting; print one JSON line a figure.

    agent_memory.py [MODEL.gguf] [--depth 65536] [--shared 49152] [--loads 10] [--tokenizer MODEL]

Requests go through HTTP to a server in this process. Memory is the driver's figure on a GPU (the
process's if NVML lists it, else the whole card's) and the anonymous resident set on a CPU.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import httpx
import numpy as np
import psutil
import torch

from mag import library
from mag.bench import speed
from mag.chat import ChatFormat, Conversation, Message
from mag.engine import Engine, EngineOptions
from mag.engine.cache.allocator import Allocator
from mag.engine.cache.units import pages_for
from mag.engine.commands import Release, Unload
from mag.formats import open_checkpoint
from mag.formats.tokenizer import Tokenizer
from mag.hardware.nvml import system_nvml
from mag.server import ServerOptions, ServerThread

MESSAGE_TOKENS, TURN_TOKENS, REPLY_TOKENS, TURNS = 1024, 200, 16, 5
WORDS = Path(argparse.__file__).read_text().split()
Messages = list[Message]


def show(figure: str, **values: object) -> None:
    print(json.dumps({"figure": figure, **values}), flush=True)


def mib(size: float) -> float:
    return round(size / 2**20, 1)


def ms(seconds: float) -> float:
    return round(1000 * seconds, 1)


def host_memory() -> int:
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def open_gauge(device: str) -> Callable[[], int]:
    """Reads the memory in use on the device. The CUDA context exists by the time it returns."""
    if device == "cpu":
        show("gauge", device="cpu", source="anonymous resident set")
        return host_memory
    torch.zeros(1, device=device)
    gpu, nvml = torch.cuda.get_device_properties(device), system_nvml()
    card = nvml.ask("DeviceGetHandleByUUID", f"GPU-{gpu.uuid}")

    def process() -> int:
        users = nvml.ask("DeviceGetComputeRunningProcesses", card) or ()
        return sum(user.usedGpuMemory or 0 for user in users if user.pid == os.getpid())

    def whole_card() -> int:
        return int(nvml.ask("DeviceGetMemoryInfo", card).used)

    if card is None:
        raise SystemExit(f"NVML does not know {gpu.name}")
    gauge = process if process() else whole_card
    show("gauge", device=gpu.name, source=f"NVML, {gauge.__name__}", context_mib=mib(gauge()))
    return gauge


class Writer:
    """Writes conversations of given lengths in tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer)
        self._random = random.Random(0)

    def text(self, tokens: int) -> str:
        words = " ".join(self._random.choices(WORDS, k=tokens))[: 8 * tokens]
        return self._tokenizer.decode(self._tokenizer.encode(words, special=False)[:tokens])

    def count(self, messages: Messages) -> int:
        return len(self._format.prompt(Conversation(tuple(messages))).tokens)

    def extend(self, opening: Messages, tokens: int) -> Messages:
        """Add turns until the prompt has about `tokens`. It ends with a user's message."""
        messages = opening or [Message("system", self.text(64)), Message("user", self.text(64))]
        while (pairs := (tokens - self.count(messages)) // (2 * MESSAGE_TOKENS + 64)) > 1:
            roles = ("assistant", "user") * (pairs - 1)
            messages = [*messages, *(Message(role, self.text(MESSAGE_TOKENS)) for role in roles)]
        messages = [*messages, Message("assistant", self.text(16))]
        rest = tokens - self.count([*messages, Message("user", "")])
        return [*messages, Message("user", self.text(max(1, rest)))]


class Turn(NamedTuple):
    history: Messages  # with the reply
    sent: float
    first_token: float
    usage: dict[str, int]

    @property
    def figures(self) -> dict[str, Any]:
        return {"first_token_ms": ms(self.first_token - self.sent), **self.usage}


class Bench:
    """One life of a server."""

    def __init__(self, engine: Engine, client: httpx.Client, gauge: Callable[[], int]) -> None:
        self.engine, self._client, self._gauge = engine, client, gauge

    def chat(self, session: str, messages: Messages) -> Turn:
        body = {
            "messages": [{"role": m.role, "content": m.text} for m in messages],
            "max_tokens": REPLY_TOKENS,
            "seed": len(messages),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent, first, reply, usage = time.perf_counter(), 0.0, "", {}
        where = {"url": "/v1/chat/completions", "headers": {"x-mag-session": session}}
        with self._client.stream("POST", json=body, **where) as response:
            if response.is_error:
                raise SystemExit(response.read().decode())
            for line in response.iter_lines():
                chunk = json.loads(line[6:]) if line.startswith("data: {") else {}
                if "error" in chunk:
                    raise SystemExit(chunk["error"]["message"])
                for choice in chunk.get("choices", ()):
                    if text := choice["delta"].get("content"):
                        first, reply = first or time.perf_counter(), reply + text
                usage = chunk.get("usage") or usage
        counts = {
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        }
        history = [*messages, Message("assistant", reply)]
        return Turn(history, sent, first or time.perf_counter(), counts)

    def settled(self) -> int:
        """The memory in use, once background transfers have stopped changing it."""
        readings: list[object] = []
        while len(readings) < 4 or len(set(readings[-4:])) > 1:
            memory = self.engine.snapshot.memory
            readings.append((memory.held, memory.ram, memory.disk))
            time.sleep(0.1)
        return self._gauge()

    def released(self) -> int:
        self.engine.command(Release())
        time.sleep(0.2)
        while self.engine.snapshot.memory.evictable:
            time.sleep(0.01)
        return self.settled()

    @contextlib.contextmanager
    def added(self, figure: str, base: int) -> Iterator[dict[str, Any]]:
        """Show the memory that the block adds to `base`, at its peak and afterwards."""
        peak, ended = base, threading.Event()
        more: dict[str, Any] = {}

        def watch() -> None:
            nonlocal peak
            while not ended.wait(0.02):
                peak = max(peak, self._gauge())

        threading.Thread(target=watch, daemon=True).start()
        yield more
        after, memory = self.settled(), self.engine.snapshot.memory
        ended.set()
        ram = mib(memory.ram_checkpoints)
        sizes = {"added_mib": mib(after - base), "peak_mib": mib(peak - base)}
        show(figure, **sizes, checkpoints_in_ram_mib=ram, **more)

    def wait_for(self, state: str) -> float:
        while (now := self.engine.snapshot.models[0]).state != state:
            if now.error:
                raise SystemExit(now.error)
            time.sleep(0.002)
        return time.perf_counter()


@contextlib.contextmanager
def serving(args: argparse.Namespace, store: Path, gauge: Callable[[], int]) -> Iterator[Bench]:
    engine = Engine(EngineOptions(args.device, store=store, tune=False, idle=0))
    engine.add_model(library.resolve(args.model))
    with (
        engine,
        ServerThread(engine, ServerOptions(port=0)) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
    ):
        yield Bench(engine, client, gauge)


def one_agent(bench: Bench, writer: Writer, depth: int, before_load: int) -> Messages:
    began = time.perf_counter()
    bench.engine.load()
    seconds = round(time.perf_counter() - began, 1)
    bench.chat("warm-up", writer.extend([], 300))
    base, memory = bench.released(), bench.engine.snapshot.memory
    show(
        "up front",
        load_s=seconds,
        weights_mib=mib(memory.weights),
        beyond_weights_mib=mib(base - before_load - memory.weights),
        scratch_by_own_count_mib=mib(memory.scratch),
    )
    messages = writer.extend([], depth - REPLY_TOKENS)
    with bench.added("one agent", base) as more:
        turn = bench.chat("one", messages)
        more |= turn.figures
    with bench.added(f"one agent, {TURNS} turns later", base):
        waits = []
        for _ in range(TURNS):
            bench.settled()  # a tool runs
            turn = bench.chat("one", [*turn.history, Message("user", writer.text(TURN_TOKENS))])
            waits.append(turn.figures["first_token_ms"])
        show("warm turn", median_ms=statistics.median(waits), all_ms=waits, **turn.usage)
    left, now = bench.released() - base, bench.engine.snapshot.memory
    scratch, overhead = mib(now.scratch - memory.scratch), mib(now.overhead - memory.overhead)
    show("one agent released", left_mib=mib(left), scratch_mib=scratch, overhead_mib=overhead)
    turn = bench.chat("one", [*turn.history, Message("user", writer.text(TURN_TOKENS))])
    show("turn after the release", **turn.figures)
    return turn.history


def after_restart(bench: Bench, messages: Messages) -> None:
    """The request arrives first and makes the model load, as an agent's would."""
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(bench.chat, "one", messages)
        loaded = bench.wait_for("ready")
    turn = reply.result()
    show("turn from disk", after_load_ms=ms(turn.first_token - loaded), **turn.figures)


def four_agents(bench: Bench, writer: Writer, depth: int, shared: int) -> None:
    opening = writer.extend([], shared)
    prompts = [writer.extend(opening, depth - REPLY_TOKENS) for _ in range(4)]
    base = bench.released()
    with bench.added("four agents", base) as more, ThreadPoolExecutor(4) as threads:
        turns = list(threads.map(bench.chat, "abcd", prompts))
        more |= {key: [turn.usage[key] for turn in turns] for key in turns[0].usage}
    show("four agents released", left_mib=mib(bench.released() - base))


def scattered_pages(engine: Engine, depth: int) -> None:
    order = np.random.default_rng(0).permutation(4 * pages_for(depth + 512))

    def scatter(allocator: Allocator, count: int, after: int | None = None) -> list[int]:
        return order[allocator.users[order] == 0][:count].tolist()

    model = engine.models()[0].id
    adjacent = speed.run(engine, model, [depth])[0].decode_tok_s
    with mock.patch.object(Allocator, "choose_run", scatter):
        scattered = speed.run(engine, model, [depth])[0].decode_tok_s
    rates = {"adjacent_tok_s": round(adjacent, 1), "scattered_tok_s": round(scattered, 1)}
    show("decode by page order", **rates, ratio=round(scattered / adjacent, 3))


def loads_and_unloads(bench: Bench, count: int, gauge: Callable[[], int], before: int) -> None:
    for number in range(1, count + 1):
        bench.chat("cycle", [Message("user", f"Load number {number}.")])
        bench.engine.command(Unload())
        bench.wait_for("unloaded")
        show("unloaded", loads=number, left_mib=mib(gauge() - before), ram_mib=mib(host_memory()))


def tokenising(name: str, depth: int) -> None:
    """Rendering and tokenising alone, with a tokenizer that has real merges."""
    tokenizer = open_checkpoint(library.resolve(name).path).tokenizer
    writer, chat, times = Writer(tokenizer), ChatFormat(tokenizer), []
    messages = writer.extend([], depth)
    for _ in range(1 + TURNS):
        began = time.perf_counter()
        chat.prompt(Conversation(tuple(messages)))
        times.append(time.perf_counter() - began)
        messages += [Message("assistant", "Done."), Message("user", writer.text(TURN_TOKENS))]
    show("render and tokenise", cold_ms=ms(times[0]), turn_ms=ms(statistics.median(times[1:])))


def forget_cached_files(folder: Path) -> None:
    """So that a restore reads the disk, where the file system takes the advice."""
    for path in folder.iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def agents(args: argparse.Namespace) -> None:
    gauge = open_gauge(args.device)
    before = gauge()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder)
        with serving(args, store, gauge) as bench:
            writer = Writer(bench.engine.models()[0].tokenizer)
            history = one_agent(bench, writer, args.depth, before)
            stopping = time.perf_counter()
        saved = mib(sum(path.stat().st_size for path in store.iterdir()))
        seconds = round(time.perf_counter() - stopping, 2)
        show("stop", seconds=seconds, saved_mib=saved, left_mib=mib(gauge() - before))
        forget_cached_files(store)
        with serving(args, store, gauge) as bench:
            after_restart(bench, [*history, Message("user", writer.text(TURN_TOKENS))])
            four_agents(bench, writer, args.depth, args.shared or args.depth * 3 // 4)
            scattered_pages(bench.engine, args.depth)
            loads_and_unloads(bench, args.loads, gauge, before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--depth", type=int, default=65536, help="tokens of one agent")
    parser.add_argument("--shared", type=int, help="tokens that four agents share; default 3/4")
    parser.add_argument("--loads", type=int, default=1, help="unloads to measure at the end")
    parser.add_argument("--tokenizer", metavar="MODEL", help="time rendering with its tokenizer")
    given = parser.parse_args()
    if not (given.model or given.tokenizer):
        parser.error("name a model, a --tokenizer, or both")
    if given.tokenizer:
        tokenising(given.tokenizer, given.depth)
    if given.model:
        agents(given)
