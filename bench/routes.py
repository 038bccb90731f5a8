"""What a server spends on each route: at a usual size, at ten times, and at or past each limit.

python -m bench.routes [growth | limits] [--only TEXT]

The server is a child with tiny models, and is killed at 2 GiB over what it holds at rest. Its chat
models get only a prompt's last tokens, so the figures are of the work around them. Linux only.
"""

import argparse
import base64
import contextlib
import io
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from tests.support.homes import lasting_kernels, make_home

Json = dict[str, Any]
CONTEXT, CAP, ROOM = 262_144, 2 << 30, 30 << 20  # tokens, bytes of memory, and of a body
MANY = 80_000  # of which a body's limits hold three lists
HELLO = [{"role": "user", "content": "Hello."}]
GAP = {"input_prefix": "a", "input_suffix": "b"}
NAMESPACE = {"type": "namespace", "name": "n"}


def words(characters: int) -> str:
    return ("the cache page cat. " * (characters // 20 + 1))[:characters]


def png(width: int, height: int, shade: int = 0, mode: str = "RGBA") -> str:
    Image.new(mode, (width, height), shade).save(out := io.BytesIO(), "PNG")
    return base64.b64encode(out.getvalue()).decode()


def seeing(*images: str) -> Json:
    return {"model": "seeing", "messages": [{"content": "What?", "images": images}]}


def in_namespace(count: int, name: str = "n") -> Json:
    tools = [{"name": f"f{number}"} for number in range(count)]
    return {"input": "a", "tools": [NAMESPACE | {"name": name, "tools": tools}]}


def updated(count: int, update: Json) -> Json:
    return in_namespace(count) | {"input": [{"type": "configuration_update", "tools": update}, "a"]}


# By a route and what grows. `n` is 1 or 10, and `mark` differs each time, so nothing is remembered.
GROWTH: dict[str, Callable[[int, int], Json]] = {
    "/api/chat 100 messages": lambda n, mark: {
        "messages": [{"content": f"{mark} {i} {words(150)}"} for i in range(100 * n)]
    },
    "/api/chat 4 images": lambda n, mark: seeing(
        *(png(640, 480, mark * 40 + i) for i in range(4 * n))
    ),
    "/api/chat an image of 2 Mpx": lambda n, mark: seeing(png(2000, 1000 * n, mark)),
    "/api/generate a context of 20,000": lambda n, _: {"prompt": "a", "context": [7] * 20_000 * n},
    "/api/embed 100 inputs": lambda n, _: {"input": [words(200)] * 100 * n},
    "/v1/embeddings 100 inputs": lambda n, _: {"input": [words(200)] * 100 * n},
    "/v1/rerank 100 documents": lambda n, _: {"query": "cat", "documents": [words(200)] * 100 * n},
    "/infill 16 snippets": lambda n, _: GAP | {"input_extra": [{"text": words(1200)}] * 16 * n},
    "/v1/completions a suffix of 20,000": lambda n, _: {"prompt": "a", "suffix": words(20_000 * n)},
    "/v1/completions 12 prompts": lambda n, _: {"prompt": [words(2000)] * 12 * n},
    "/v1/chat/completions 12 replies": lambda n, _: {"messages": HELLO, "n": 12 * n},
    "/v1/responses 100 stored items": lambda n, mark: {
        "input": [{"content": f"{mark} {i} {words(150)}"} for i in range(100 * n)]
    },
    "/tokenize 100,000 characters": lambda n, _: {"content": words(100_000 * n)},
    "/detokenize 25,000 tokens": lambda n, _: {"tokens": [97] * 25_000 * n},
}
LIMITS: dict[str, Callable[[], Json]] = {
    "/api/chat one long text": lambda: {"messages": [words(ROOM)]},
    "/api/chat many options": lambda: {
        "messages": HELLO,
        "options": dict.fromkeys(range(2_000_000), 0),
    },
    "/api/chat a long name": lambda: {"messages": HELLO, "model": "a/" * (ROOM // 2)},
    "/api/chat many images": lambda: seeing(*map(str, range(2_000_000))),
    "/api/chat many images, to a text model": lambda: {
        "messages": [{"images": [*map(str, range(2_000_000))]}, *HELLO]
    },
    "/api/chat an image at the limit": lambda: seeing(png(8000, 8000)),
    "/api/chat an image past it": lambda: seeing(png(8001, 8000)),
    "/api/chat too many pixels in all": lambda: seeing(
        *(png(8000, 7999 - i, mode="1") for i in range(16))
    ),
    "/api/chat an image of escapes": lambda: seeing("%41" * (ROOM // 3)),
    "/api/generate a long context": lambda: {"prompt": "a", "context": [7] * 2_000_000},
    "/api/generate a long template": lambda: {"prompt": "a", "template": "{{" + " " * ROOM},
    "/api/generate a long suffix": lambda: {"prompt": "a", "suffix": words(ROOM)},
    "/api/show a long name": lambda: {"model": "a:" * (ROOM // 2)},
    "/api/embed many inputs": lambda: {"input": ["a"] * 260_000},
    "/api/embeddings one long text": lambda: {"prompt": words(ROOM)},
    "/v1/embeddings many inputs": lambda: {"input": ["a"] * 2_000_000},
    "/v1/embeddings many token ids": lambda: {"input": [7] * 2_000_000},
    "/v1/embeddings too many tokens in all": lambda: {
        "input": [words(8000)] * 2048,
        "truncate": True,
    },
    "/v1/embeddings one long word": lambda: {"input": "a" * ROOM},
    "/v1/embeddings only spaces": lambda: {"input": " " * ROOM},
    "/v1/embeddings long words, at the limits": lambda: {"input": ["a" * (1 << 20)] * 16},
    "/v1/rerank many documents": lambda: {"query": "a", "documents": ["a"] * 260_000},
    "/v1/rerank a long query": lambda: {"query": words(ROOM), "documents": ["a"] * 2048},
    "/v1/rerank one long word": lambda: {"query": "a", "documents": ["a" * ROOM]},
    "/infill a long prefix": lambda: GAP | {"input_prefix": words(ROOM)},
    "/infill many snippets": lambda: GAP | {"input_extra": [{"text": "a"}] * 260_000},
    "/infill long snippets": lambda: GAP | {"input_extra": [{"text": words(ROOM >> 10)}] * 1024},
    "/infill many samplers": lambda: GAP | {"samplers": ["top_k"] * 260_000},
    "/infill a long response field": lambda: GAP | {"response_fields": ["/" * ROOM], "n": 128},
    "/v1/completions many prompts": lambda: {"prompt": ["a"] * 2_000_000},
    "/v1/completions a suffix for each prompt": lambda: {
        **{"prompt": ["a"] * 127 + [words(20_000)], "suffix": words(250_000)}
    },
    "/v1/completions too many scores": lambda: {
        **{"prompt": [words(200_000)] * 128, "echo": True, "logprobs": 20}
    },
    "/v1/completions many choices": lambda: {"prompt": "a", "guided_choice": ["a"] * 2_000_000},
    "/v1/completions a long grammar": lambda: {"prompt": "a", "grammar": "root ::= " + "(" * ROOM},
    "/v1/chat/completions too many replies": lambda: {"messages": HELLO, "n": 10**9},
    "/v1/responses many references": lambda: {"input": [{"id": f"r{i}"} for i in range(MANY)]},
    "/v1/responses a long namespace": lambda: in_namespace(MANY, "n" * (ROOM // 2)),
    "/v1/responses a namespace removed often": lambda: updated(
        MANY, {"remove": [NAMESPACE] * MANY}
    ),
    "/v1/responses a namespace added often": lambda: updated(
        MANY, {"add": [{"reference": NAMESPACE}] * MANY}
    ),
    "/v1/responses a namespace chosen often": lambda: (
        in_namespace(MANY) | {"tool_choice": {"type": "allowed_tools", "tools": [NAMESPACE] * MANY}}
    ),
    "/v1/responses many updates": lambda: {
        "input": [{"type": "configuration_update", "text": {i: 0}} for i in range(MANY)] + ["a"]
    },
    "/tokenize at the limit": lambda: {"content": words(2 << 20), "with_pieces": True},
    "/tokenize at the limit, in emoji": lambda: {"content": "🙂" * (2 << 18), "with_pieces": True},
    "/tokenize past it": lambda: {"content": words(ROOM)},
    "/detokenize many tokens": lambda: {"tokens": [7] * 2_000_000},
}


def serve(folder: Path) -> None:
    from mag.engine import Engine, EngineOptions
    from mag.library import LocalModel
    from mag.server import ServerOptions, ServerThread
    from tests.support import chat, models, pooling, vision

    class Brief(Engine):
        def submit_together(self, requests: Any) -> Any:
            cut = {"prompt": [7], "max_tokens": 1, "images": None, "outline": None}
            cut |= {"message_starts": (), "resume_points": ()}
            return super().submit_together([(replace(r, **cut), sink) for r, sink in requests])

        def prewarm(self, request: Any) -> None:
            pass

    logging.disable(logging.WARNING)
    more = {"vocab_size": models.VOCABULARY + 4}
    path = models.tiny_model(
        folder, "llama", "hf", CONTEXT, template=chat.THINKING_XML, settings=more
    )
    tokenizer = models.byte_tokenizer()
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(path / "tokenizer.json"))
    paths = {
        "embedder": pooling.tiny_encoder(folder / "embedder", longest=1024),
        "reranker": pooling.tiny_encoder(folder / "reranker", scores=True, longest=1024),
        "seeing": vision.tiny_vision_model(folder / "seeing", "qwen35", context=CONTEXT)[0],
        "chat": path,
    }
    with Brief(EngineOptions("cpu", tune=False, disk=0, draft="off")) as engine:
        for name, path in paths.items():
            engine.load(engine.add_model(LocalModel(name, path)).id)
        with ServerThread(engine, ServerOptions(port=0)) as server:
            print(server.url, flush=True)
            sys.stdin.read()


class Child:
    """The server, and what a request costs it."""

    def __init__(self, folder: str) -> None:
        command = [sys.executable, "-m", "bench.routes", "--serve", folder]
        self.process = psutil.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.url = self.process.stdout.readline().strip()
        for route, make in GROWTH.items():
            self.cost(route, make(1, 0))
        threading.Thread(target=self._cap, args=(self._status("VmRSS") + CAP,), daemon=True).start()

    def stop(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.kill()

    def cost(self, route: str, body: Json) -> tuple[float, float, str]:
        """Milliseconds of CPU time, the MiB by which its memory rose, and the answer."""
        content = json.dumps(body, separators=(",", ":"))
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # the peak starts anew
        clock = ~self.process.pid << 3 | 2  # as clock_getcpuclockid makes it
        began, held = time.clock_gettime(clock), self._status("VmRSS")
        try:
            url = self.url + route.split()[0]
            reply = httpx.post(url, content=content, timeout=60, trust_env=False)
            answer = f"{reply.status_code} {reply.text[:110] if reply.is_error else ''}"
        except httpx.TransportError as error:
            return float("nan"), float("nan"), f"no answer: {error}"
        return (
            (time.clock_gettime(clock) - began) * 1e3,
            (self._status("VmHWM") - held) / 2**20,
            answer,
        )

    def _cap(self, most: int) -> None:
        """An rlimit would also count the addresses that the engine only reserves."""
        with contextlib.suppress(psutil.Error):
            while self.process.memory_info().rss < most:
                time.sleep(0.05)
            self.process.kill()

    def _status(self, name: str) -> int:
        text = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{name}:\s*(\d+)", text)[0]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", default=["growth", "limits"])
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    wanted, child = re.compile(options.only).search, None
    with tempfile.TemporaryDirectory() as home:
        os.environ["MAG_HOME"] = str(make_home(Path(home, "mag"), lasting_kernels()))
        try:
            child = Child(tempfile.mkdtemp(dir=home))
            for route in filter(wanted, GROWTH if "growth" in options.parts else ()):
                usual, large = (
                    min(child.cost(route, GROWTH[route](n, n + mark)) for mark in range(3))
                    for n in (1, 10)
                )
                times = f"{usual[0]:6.0f} ms {large[0]:6.0f} ms {large[0] / usual[0]:5.1f}x"
                print(f"{route:46} {times} {large[2]}", flush=True)
            for route in filter(wanted, LIMITS if "limits" in options.parts else ()):
                ms, mib, answer = child.cost(route, LIMITS[route]())
                print(f"{route:46} {ms:6.0f} ms {mib:6.0f} MiB {answer}", flush=True)
                if answer.startswith("no answer"):
                    child.stop()
                    child = Child(tempfile.mkdtemp(dir=home))
        finally:
            if child:
                child.stop()


if __name__ == "__main__":
    main()
