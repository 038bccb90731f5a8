"""Uses mag 0.1.0, and saves the home that it leaves and the answers that it gave.

mkdir OLD; git archive fae742c | tar -x -C OLD
python -m tests.upgrade.make_home OLD SCRATCH

It needs that commit, which the tests do not. SCRATCH/home stays, with its caches.
"""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx

from mag.agents import AGENTS
from tests.agents.test_connection import SAMPLES, TARGET
from tests.support import processes
from tests.support.hub import Hub
from tests.upgrade import homes, manual
from tests.upgrade.homes import KEY, MODEL

CONFIG = f"""version = 1
# Every setting but the port and the upstream.
device = "cpu"
kv = "k8v4"
quantize = "q4"
activations = "auto"
draft = "off"
context = 2048
memory = "4GiB"
ram = "off"
disk = "1GB"
host = "127.0.0.1"
api_key = "{KEY}"
allowed_hosts = ["box.example", "other.example"]
idle = "2h"
tune = false
"""
_OPTIONS = """
import json, typer.main, mag.cli.app
app = typer.main.get_command(mag.cli.app.app)
flags = lambda c: [f for p in c.params for f in p.opts + p.secondary_opts if f[0] == "-"]
print(json.dumps({name: flags(command) for name, command in app.commands.items()}))
"""


@contextmanager
def serving(root, options):
    with processes.started("serve", MODEL, stdout=subprocess.DEVNULL, **options) as process:
        record = processes.wait_for(lambda: [*root.glob("mag/state/servers/*/*.json")])
        url = json.loads(record[0].read_bytes())["url"]
        headers = {"authorization": f"Bearer {KEY}"}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http:
            http.post("/v1/completions", json={"prompt": "a" * 300}).raise_for_status()
            yield url, http
        processes.mag("stop", "--port", url.rpartition(":")[2], check=True, **options)
        assert process.wait() == 0


def write_agents_files(root):
    """Returns each file's text. Cline has none, so that `connect` makes one."""
    texts = {}
    for agent in (agent for agent in AGENTS if agent.name != "cline"):
        for file in agent.files(TARGET):
            (path := file.path(root / "user" / agent.home)).parent.mkdir(
                parents=True, exist_ok=True
            )
            text = SAMPLES[path.suffix].replace("\n", "\r\n" if agent.name == "codex" else "\n")
            path.write_bytes(text.encode())
            path.chmod(0o644)
            texts[path.relative_to(root).as_posix()] = text
    return texts


def main(old, scratch):
    root, seen = scratch / "home", {}
    (root / "mag/config").mkdir(parents=True)
    (root / "mag/config/config.toml").write_text(CONFIG)
    seen["agents' files"] = write_agents_files(root)

    def options(root, **more):
        return {"cwd": old, "env": homes.environment(root) | {"OMP_NUM_THREADS": "1"} | more}

    def mag(*arguments, **more):
        result = processes.mag(*arguments, **options(root, **more))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else None

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.repositories["org/m-GGUF"] = {"m-Q8_0.gguf": homes.weights(scratch)}
        mag("pull", MODEL, HF_HUB_OFFLINE="0", HF_ENDPOINT=hub.url)
        hub.shutdown()

    shutil.copytree(root, other := scratch / "manual", symlinks=True)
    with serving(other, options(other)) as (url, http):
        port = url.rpartition(":")[2]
        run = partial(processes.mag, input="Hello.", **options(other, MAG_PORT=port))
        places = {"MODEL": MODEL, "URL": url, "FOLDER": str(scratch), "KEY": KEY}
        requests = {name: manual.answer_to(http, *each) for name, each in manual.REQUESTS.items()}
        commands = {line: manual.result_of(run, line, **places) for line in manual.COMMANDS}
    flags = json.loads(subprocess.check_output([sys.executable, "-c", _OPTIONS], **options(other)))

    mag("tune", MODEL, "--seconds", "20", "--export", root / "user/tunings.json")
    seen["tunings"] = mag("tune", "--export", scratch / "again.json", "--json")["exported"]
    mag("bench", MODEL, "--depth", "64", "--tokens", "8")
    mag("bench", MODEL, "--workload", "quality", "--depth", "64", "--tokens", "8")
    mag("bench", MODEL, "--workload", "agents", "--depth", "1024", "--tokens", "8")
    seen["runs"] = [{"id": r["id"], "rows": r["rows"]} for r in mag("bench", "--history", "--json")]
    with serving(root, options(root)) as (url, _):
        mag("launch", "pi", "--url", url)
        for agent in AGENTS:
            mag("connect", agent.name, "--url", url, "--api-key", KEY)
    limits = "--compute", "99", "--temperature", "109", "--power", "4000", "--memory", "3GiB"
    seen["limits"] = mag("limit", *limits, "--json")

    homes.SAVED.mkdir(exist_ok=True)
    saved = {"home": homes.packed(root), "seen": seen}
    saved["manual"] = requests | {"commands": commands, "flags": flags}
    for name, members in saved.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in members.items())
        (homes.SAVED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
