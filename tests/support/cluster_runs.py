"""`mag serve --cluster` on real Ray. Each run needs a network namespace of its own.

python -m tests.support.cluster_runs local|two_boxes MODEL
"""

import ipaddress
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.people import add_person, bearer, remove_person
from tests.support.serving import events

URL = "http://127.0.0.1:10100"
CHAT = "/v1/chat/completions"
HEAD, OTHER = "10.77.0.1", "10.77.0.2"
PATIENCE = 600  # seconds; kernels may have to compile

http = httpx.Client(base_url=URL, trust_env=False, timeout=PATIENCE)


def ip(*words, inside=()):
    subprocess.run([*inside, "ip", *words], check=True)


def mag(*words):
    done = subprocess.run([sys.executable, "-m", "mag", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, condition
        time.sleep(0.2)
    return value


def serve(model, address, *flags):
    flags = ["--cluster", address, "--no-tune", "--draft", "off", "--kv", "f16", *flags]
    command = [sys.executable, "-m", "mag", "serve", model, *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def await_serving(front):
    said = []
    for line in front.stderr:
        said.append(line)
        if line.startswith("serving"):
            return line
    raise AssertionError("".join(said))


def status():
    return http.get("/mag/status").json()


def sessions(*states):
    return [each for each in status()["sessions"] if not states or each["state"] in states]


def replica_of(session):
    return session["id"].partition("/")[0]


def replica_processes():
    named = psutil.process_iter(["cmdline"])
    return [p for p in named if "".join(p.info["cmdline"] or ()).startswith("ray::ServeReplica")]


def body(text, tokens, **fields):
    messages = [{"role": "user", "content": text}]
    return {
        "messages": messages,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
    } | fields


def streamed(name, tokens):
    """The events of a reply whose letters only this request may get."""
    letter = name[-1]
    schema = {"type": "string", "pattern": f"^{letter}{{{tokens + 50}}}$"}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    fields = body(name, tokens, stream=True, response_format=wanted, ignore_eos=False)
    with http.stream("POST", CHAT, json=fields, headers={"x-mag-session": name}) as response:
        assert response.status_code == 200, response.read()
        return list(events(response.iter_lines()))


def check_conversations_stay():
    """None of them has a session header."""
    histories = [[{"role": "user", "content": f"{n} " + "word " * 30}] for n in range(16)]
    for turn in range(3):
        for history in histories:
            reply = http.post(CHAT, json={"messages": history, "max_tokens": 2}).json()
            assert not turn or reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 128
            history += [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": "On."},
            ]
    seen = sessions()
    assert [each["turn"] for each in seen] == [3] * len(histories)
    assert len({replica_of(each) for each in seen}) == 2


def check_a_death(kill, back=lambda: None):
    """Under load. Each reply is whole and its own, or else it ends with an error."""
    names, tokens = [f"load-{letter}" for letter in "abcdefghijklmnop"], 400
    http.post("/mag/limits", json={"compute": 1}).raise_for_status()
    with ThreadPoolExecutor(len(names)) as pool:
        replies = {name: pool.submit(streamed, name, tokens) for name in names}
        until(lambda: len(sessions("queued", "prefill", "decode")) == len(names))
        placed = {s["name"]: replica_of(s) for s in sessions() if s["name"] in names}
        kill()
        until(lambda: any(reply.done() for reply in replies.values()))
        until(lambda: http.post("/mag/limits", json={"compute": None}).is_success)
    failed = set()
    for name, reply in replies.items():
        *chunks, last, done = reply.result()
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        assert done == "[DONE]" and set(text) <= {'"', name[-1], " ", "\n"}, (name, text)
        if "error" in last:
            assert last["error"]["type"] == "server_error"
            failed.add(name)
        else:
            assert last["choices"][0]["finish_reason"] == "length" and len(text) >= tokens
    (dead,) = {placed[name] for name in failed}
    assert failed == {name for name in names if placed[name] == dead} != set(names)
    for name in failed:  # as a client would
        assert "error" not in streamed(name, 4)[-2]
    back()
    until(lambda: (now := status())["error"] is None and len(now["devices"]) == 2)
    assert dead not in {replica_of(each) for each in sessions()}
    print(
        f"{len(failed)} of {len(names)} replies were on the dead replica, and ended with an error"
    )


def check_a_hang_up():
    http.post("/mag/limits", json={"compute": 1}).raise_for_status()
    with http.stream("POST", CHAT, json=body("Bye.", 3000, stream=True)):
        (running,) = until(lambda: sessions("prefill", "decode"))
    until(lambda: not sessions("queued", "prefill", "decode"))
    assert [s["finish_reason"] for s in sessions() if s["id"] == running["id"]] == ["cancelled"]
    http.post("/mag/limits", json={"compute": None}).raise_for_status()


def check_keys():
    key = add_person("ada")
    texts = [f"Key {n}." for n in range(8)]
    assert {http.post(CHAT, json=body(t, 1), headers=bearer(key)).status_code for t in texts} == {
        200
    }
    remove_person("ada")
    assert {http.post(CHAT, json=body(t, 1), headers=bearer(key)).status_code for t in texts} == {
        401
    }


def listeners():
    found = (each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN)
    addresses = (ipaddress.ip_address(each.laddr.ip) for each in found)
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def local(model):
    ip("link", "add", "near", "type", "veth", "peer", "name", "far")  # for Ray to leave alone
    ip("address", "add", f"{HEAD}/24", "dev", "near")
    ip("link", "set", "near", "up")
    wrong = serve(str(Path.home() / "missing.gguf"), "local")
    last = wrong.communicate()[1].splitlines()[-1]
    assert wrong.returncode == 1 and "a replica did not start" in last and "missing.gguf" in last

    front = serve(model, "local", "--replicas", "2")
    await_serving(front)
    assert all(address.is_loopback for address in listeners())
    assert [device["name"] for device in status()["devices"]] == ["cpu", "cpu#2"]
    check_conversations_stay()
    check_a_hang_up()
    check_keys()
    check_a_death(lambda: replica_processes()[0].kill())
    assert [device["name"] for device in status()["devices"]] == ["cpu", "cpu#2"]
    assert all(address.is_loopback for address in listeners())
    requests = status()["totals"]["requests"]
    mag("stop")
    assert front.wait() == 0
    until(lambda: not listeners() and not replica_processes())
    assert sum(row["requests"] for row in json.loads(mag("usage", "--json"))["rows"]) == requests


def start_ray(home, *flags, inside=()):
    """With a home of its own, as on a box of its own."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks for cloud metadata
    if not (home / "cache").exists():
        (home / "cache").symlink_to(Path(os.environ["MAG_HOME"], "cache"))
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    flags = [*flags, "--disable-usage-stats", "--object-store-memory=200000000"]
    variables = os.environ | {"HOME": str(home), "MAG_HOME": str(home)}
    node = subprocess.Popen([*inside, *ray, *flags], env=variables, stdout=subprocess.PIPE)
    assert any(b"Ray runtime started" in line for line in node.stdout)
    return node


def two_boxes(model):
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["PYTHONUNBUFFERED"] = "1"
    socket.sethostname("head")
    holder = ["unshare", "--net", "--uts", "sh", "-c", "hostname other; echo; exec sleep infinity"]
    other = subprocess.Popen(holder, stdout=subprocess.PIPE)
    other.stdout.readline()
    inside = ["nsenter", "--net", "--uts", "--target", str(other.pid)]
    ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", str(other.pid))
    for link, address, where in (("near", HEAD, ()), ("far", OTHER, inside)):
        ip("address", "add", f"{address}/24", "dev", link, inside=where)
        ip("link", "set", link, "up", inside=where)
    ip("link", "set", "lo", "up", inside=inside)
    head = ["--head", "--include-dashboard=false", f"--node-ip-address={HEAD}"]
    start_ray(Path.home() / "head", *head)

    def start_other():
        until(lambda: psutil.net_if_stats()["near"].isup)
        flags = [f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"]
        return start_ray(Path.home() / "other", *flags, inside=inside)

    def lose_other():
        processes = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
        ip("link", "set", "far", "down", inside=inside)  # so that no connection is even closed
        for process in processes:
            process.kill()

    def bring_back():
        ip("link", "set", "far", "up", inside=inside)
        start_other()

    node = start_other()
    too_many = serve(model, f"{HEAD}:6379", "--replicas", "3")
    assert "the cluster has 2, not 3" in too_many.communicate()[1] and too_many.returncode == 1
    front = serve(model, f"{HEAD}:6379")
    assert "on head, other at" in await_serving(front)
    check_conversations_stay()
    assert {each["box"] for each in sessions()} == {"head", "other"}
    check_keys()
    http.post("/mag/commands", json={"kind": "limit", "power": 50, "box": "other"})
    powers = {device["box"]: device["limits"]["power"] for device in status()["devices"]}
    assert powers == {"head": None, "other": 50}
    print(mag("status"))
    check_a_death(lose_other, bring_back)
    front.terminate()
    assert front.wait() == 0
    until(lambda: not replica_processes())


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in its own namespace"
    ip("link", "set", "lo", "up")
    {"local": local, "two_boxes": two_boxes}[sys.argv[1]](sys.argv[2])
