"""The time that `--cluster local` adds to a warm turn's first token.

python bench/cluster_overhead.py [MODEL_FILE] [--depth CHARACTERS] [--turns N]

It needs Linux and mag-engine[cluster]. It runs itself with an empty home, on a network that has
only loopback. Without a file it serves the tests' tiny model, whose own time hides nothing.
"""

import argparse
import inspect
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
APART = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
TEXT = inspect.getsource(argparse) + inspect.getsource(inspect)
SERVERS = {"plain": [], "cluster": ["--cluster", "local"]}
WARM_UP = 5  # turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--depth", type=int, default=16384)
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--apart", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.apart:
        with tempfile.TemporaryDirectory() as home:
            variables = {"HOME": home, "PATH": "/usr/bin:/bin:/usr/sbin", "PYTHONPATH": str(ROOT)}
            command = [*APART, sys.executable, *sys.argv, "--apart"]
            sys.exit(subprocess.run(command, env=variables).returncode)
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    from tests.support.homes import lasting_kernels, make_home
    from tests.support.models import tiny_model

    os.environ["MAG_HOME"] = str(make_home(Path.home() / "mag", lasting_kernels()))
    if options.model is None:
        options.model = tiny_model(Path.home(), context=2 * options.depth + 8192)
    for name, flags in SERVERS.items():  # one at a time, so that idle Ray slows only its own
        times = measure(options.model, flags, options.depth, options.turns)
        median, ninth = statistics.median(times), statistics.quantiles(times, n=10)[-1]
        print(f"{name:8} first token after {median:.1f} ms, and {ninth:.1f} ms at the 90th centile")
        if name == "plain":
            plain = median
    print(f"the cluster adds {median - plain:.1f} ms")


def measure(model: Path, flags: list[str], depth: int, turns: int) -> list[float]:
    """Milliseconds for each warm turn. None has a session header, so the front must read them."""
    usual = ["--no-tune", "--disk", "off", "--draft", "off", "--device", "cpu"]
    command = [sys.executable, "-m", "mag", "serve", str(model), *usual, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        while not (line := server.stderr.readline()).startswith("serving"):
            if not line or line.startswith("mag: "):
                sys.exit(line or "the server has ended")
        messages, times = [{"role": "user", "content": TEXT[:depth]}], []
        with httpx.Client(base_url="http://127.0.0.1:10100", timeout=None) as http:
            for turn in range(WARM_UP + turns):
                times.append(first_token(http, messages))
                messages.append({"role": "assistant", "content": "Yes."})
                messages.append({"role": "user", "content": f"Turn {turn}."})
                time.sleep(0.2)  # an agent runs a tool
        server.terminate()
    return times[WARM_UP:]


def first_token(http: httpx.Client, messages: list[dict[str, str]]) -> float:
    body, began = {"messages": messages, "max_tokens": 1, "stream": True}, time.perf_counter()
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        arrivals = [
            (time.perf_counter(), json.loads(line[6:])["choices"][0])
            for line in response.iter_lines()
            if line.startswith("data: {")
        ]
    said = (
        at for at, choice in arrivals if choice["finish_reason"] or choice["delta"].get("content")
    )
    return (next(said) - began) * 1000


if __name__ == "__main__":
    main()
