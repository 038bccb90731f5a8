"""What HTTP and a workbench cost a streaming client, and how long a deep prefill keeps it waiting.

python bench/serving.py MODEL [--prefill 65536] [--depth 4096] [--tokens 512] [--rounds 3]

The client runs in another process. Replies are biased to single letters, so that a model with
random weights never stops early and every token reaches the client as one character. Each has a
seed of its own, so that none can be drafted from another.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import string
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import httpx

from mag import library
from mag.bench import text
from mag.chat import user_prompt
from mag.cli.service import _SWITCH_SECONDS
from mag.engine import Engine, EngineOptions, Event, Finished, ModelSpec, Request, SamplingOptions
from mag.server import ServerOptions, ServerThread

Json = dict[str, Any]
SETTLING_TOKENS = 32  # that a session decodes before the other's prompt is sent
OPENING_SECONDS = 3


def stream(url: str, body: Json) -> Iterator[tuple[float, int]]:
    """When each piece of the reply came, and its tokens."""
    address = f"{url}/v1/chat/completions"
    with httpx.stream("POST", address, json=body, timeout=600, trust_env=False) as response:
        if response.is_error:
            raise RuntimeError(response.read().decode())
        for line in response.iter_lines():
            if line.startswith("data: {"):
                now, chunk = time.perf_counter(), json.loads(line[6:])
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                delta = chunk["choices"][0]["delta"]
                if piece := delta.get("content") or delta.get("reasoning_content"):
                    yield now, len(piece)


def client_speed(url: str, body: Json) -> float:
    (first, _), *rest = stream(url, body)
    if not rest:
        raise RuntimeError("the reply came in one piece: raise --tokens")
    return sum(count for _, count in rest) / (rest[-1][0] - first)


def client_waits(url: str, decoder: Json, reader: Json) -> Json:
    """From sending the long prompt until its first token, so that tokenising it counts."""
    pieces, count = stream(url, decoder), 0
    while count < SETTLING_TOKENS:
        sent, more = next(pieces)
        count += more
    times, count = [sent], 0
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(lambda: list(stream(url, reader))[0][0])  # noqa: RUF015
        for now, more in pieces:
            times.append(now)
            count += more
            if reading.done():
                break
        else:
            raise RuntimeError("the decoding session filled its context first: lower --prefill")
    waits = [later - earlier for earlier, later in pairwise(times)]
    longest = max(waits)
    return {
        "longest_wait_ms": round(1000 * longest, 1),
        "at_s": round(times[waits.index(longest)] - sent, 2),
        "next_longest_ms": [round(1000 * wait) for wait in sorted(waits, reverse=True)[1:6]],
        "median_wait_ms": round(1000 * statistics.median(waits), 1),
        "decode_tok_s": round(count / (times[-1] - sent), 1),
        "prefill_s": round(reading.result() - sent, 2),
    }


def engine_speed(engine: Engine, model: ModelSpec, body: Json) -> float:
    """The same request with no server in its way."""
    ends: list[Finished] = []
    done = threading.Event()

    def sink(events: Sequence[Event]) -> None:
        if events and isinstance(events[-1], Finished):
            ends.append(events[-1])
            done.set()

    prompt = user_prompt(model.tokenizer, body["messages"][0]["content"])
    sampling = SamplingOptions(body["temperature"], logit_bias=body["logit_bias"])
    engine.submit(Request(model.id, prompt, body["max_tokens"], sampling), sink)
    done.wait()
    if ends[0].reason != "length":
        raise RuntimeError(ends[0].error or ends[0].reason)
    return (ends[0].usage.output_tokens - 1) / ends[0].decode_seconds


def request(model: ModelSpec, depth: int, tokens: int) -> Json:
    """A prompt within a few tokens of `depth`, which shares no prefix with another."""
    tokenizer = model.tokenizer
    words = tokenizer.encode(f"{text.nonce()} {text.prose(7 * depth, depth)}", special=False)
    content = tokenizer.decode(words[: max(1, depth - len(user_prompt(tokenizer, "")))])
    letters = (tokenizer.encode(letter, special=False)[-1] for letter in string.ascii_letters)
    return {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": tokens,
        "temperature": 1.0,
        "logit_bias": {token: 100.0 for token in letters if len(tokenizer.token_bytes(token)) == 1},
        "stream": True,
    }


@contextmanager
def workbench(url: str) -> Iterator[None]:
    """The real one, attached on a terminal of 160x48 that is read as fast as it draws."""
    master, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (48, 160))
    command = [sys.executable, "-m", "mag", "--url", url]
    environment = os.environ | {"TERM": "xterm-256color"}
    ends = dict.fromkeys(("stdin", "stdout"), terminal)
    with (
        subprocess.Popen(command, env=environment, **ends) as screen,
        subprocess.Popen(["cat"], stdin=master, stdout=subprocess.DEVNULL) as reader,
    ):
        try:
            time.sleep(OPENING_SECONDS)
            yield
            if screen.poll() is not None:
                raise RuntimeError("the workbench failed")
        finally:
            screen.kill()
            reader.kill()


def show(name: str, **figures: object) -> None:
    print(json.dumps({"measure": name, **figures}), flush=True)


def measure(engine: Engine, url: str, client: Executor, args: argparse.Namespace) -> None:
    model = engine.models()[0]
    body = request(model, args.depth, args.tokens)
    client.submit(client_speed, url, body).result()  # fills the cache, and warms both processes
    own, seen = [], []
    for _ in range(args.rounds):  # in turns, so that a drifting clock rate touches both alike
        own.append(engine_speed(engine, model, body))
        seen.append(client.submit(client_speed, url, body).result())
    show(
        "streamed decode",
        depth=args.depth,
        engine_tok_s=[round(speed, 1) for speed in own],
        http_tok_s=[round(speed, 1) for speed in seen],
        share=round(statistics.median(seen) / statistics.median(own), 3),
    )
    with workbench(url):
        shown = [client.submit(client_speed, url, body).result() for _ in range(args.rounds)]
    share = round(statistics.median(shown) / statistics.median(seen), 3)
    show("with a workbench open", http_tok_s=[round(speed, 1) for speed in shown], share=share)
    decoder = body | {"max_tokens": model.context}
    for _ in range(args.prefills):
        waits = client.submit(client_waits, url, decoder, request(model, args.prefill, 1))
        show("decode beside a prefill", prefill_tokens=args.prefill, **waits.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--depth", type=int, default=4096, help="prompt of the decoding session")
    parser.add_argument("--tokens", type=int, default=512, help="of each timed reply")
    parser.add_argument("--rounds", type=int, default=3, help="timed replies each way")
    parser.add_argument("--prefill", type=int, default=65536, help="prompt of the other session")
    parser.add_argument("--prefills", type=int, default=2, help="how often to send one")
    args = parser.parse_args()
    sys.setswitchinterval(_SWITCH_SECONDS)  # as in `mag serve`
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        Engine(EngineOptions(args.device, draft=args.draft, tune=False, disk=0)) as engine,
        ServerThread(engine, ServerOptions(port=0)) as server,
    ):
        began = time.perf_counter()
        model = engine.add_model(library.resolve(args.model))
        if max(args.prefill, args.depth + args.tokens) >= model.context:
            parser.error(f"the context of {model.id} is only {model.context}")
        engine.load()
        seconds = round(time.perf_counter() - began, 1)
        show("load", model=model.id, device=engine.snapshot.device, seconds=seconds)
        measure(engine, server.url, client, args)


if __name__ == "__main__":
    main()
