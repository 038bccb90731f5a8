"""Serves a model, points one real agent at it, and prints what happened as JSON.

`test_real_agents.py` runs this inside a new network namespace, from an empty project folder.
"""

import fcntl
import json
import logging.handlers
import os
import re
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from mag.agents import find
from mag.chat.format import common_length
from mag.engine import Engine, EngineOptions
from mag.formats import open_checkpoint
from mag.library import LocalModel
from mag.models import trace
from tests.support.chat import xml_call
from tests.support.models import tiny_model
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Served

TASK = "Read note.txt and tell me what it says."
NOTE = Path("note.txt").absolute()
# Hermes tries other servers' routes, with a key and without, to learn which server this is.
PROBE = re.compile(r"refused with 40[14] at (/api/v1/models|/api/tags|/version|(/v1)?/\*):")
AGENTS = {  # the arguments for one task, and the call that reads the note
    "claude-code": (["-p", TASK, "--allowedTools", "Read"], xml_call("Read", file_path=str(NOTE))),
    "codex": (["exec", "--skip-git-repo-check", TASK], xml_call("exec_command", cmd=f"cat {NOTE}")),
    "opencode": (["run", TASK], xml_call("read", filePath=str(NOTE))),
    "pi": (["-p", TASK], xml_call("read", path=str(NOTE))),
    "oh-my-pi": (["-p", TASK], xml_call("read", path=str(NOTE), i="reading the note")),
    "cline": ([TASK], xml_call("read_files", files=[{"path": str(NOTE)}])),
    "hermes": (["chat", "-Q", "-q", TASK], xml_call("read_file", path=str(NOTE))),
    "openclaw": (
        ["agent", "--local", "--agent", "main", "-m", TASK],
        xml_call("read", path=str(NOTE)),
    ),
}


def reply(call, word, prompt):
    thought = "I know what to do.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    if not prompt.startswith("<|im_start|>tools"):
        return f"{thought}A title"
    if f"word is {word}" not in prompt:
        return thought + call
    answer = f"The note says {word}, and nothing else."
    if '"name": "submit_and_exit"' in prompt:  # Cline asks again until this is called
        return thought + xml_call("submit_and_exit", summary=answer, verified=True)
    return thought + answer


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in its own namespace"
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def run_agent(stack, engine, name, way, task, seconds=300):
    arguments = [task if argument == TASK else argument for argument in AGENTS[name][0]]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    port = Served.start(engine, stack, api_key="a-key").url.rpartition(":")[2]
    command = [sys.executable, "-m", "mag", way, name, "--port", port, "--api-key", "a-key"]
    if way == "connect":
        subprocess.run(command, check=True, stdout=sys.stderr)
        command = [find(name).command]
    else:
        command.append("--")
    output = Path("../output.txt")  # and no pipe, which an agent's daemon would hold open
    with output.open("wb") as file:
        done = subprocess.run(
            command + arguments, env=environment, stdout=file, stderr=file, timeout=seconds
        )
    return {"status": done.returncode, "output": output.read_text(errors="replace")[-3000:]}


def main(name, way, word, model):
    raise_loopback()
    logging.getLogger("mag").addHandler(log := logging.handlers.BufferingHandler(100))
    NOTE.write_text(f"The secret word is {word}.\n")
    call = AGENTS[name][1]
    with ExitStack() as stack:
        if model:
            engine = stack.enter_context(Engine(EngineOptions(context=32768, tune=False, disk=0)))
            engine.add_model(LocalModel("granite", Path(model)))
            AGENTS["pi"][0].extend(["--tools", "read"])  # so small a model would also try an edit
        else:
            engine = ScriptedEngine(lambda prompt: reply(call, word, prompt), context=131072)
            files = open_checkpoint(tiny_model(Path(stack.enter_context(TemporaryDirectory()))))
            engine.served.checkpoint, engine.served.graph = files, trace(files).graph  # to be shown
        outcome = run_agent(stack, engine, name, way, TASK, 1800 if model else 300)
    subprocess.run([sys.executable, "-m", "mag", "disconnect", name], check=True)
    requests = getattr(engine, "requests", [])
    turns = [
        r for i, r in enumerate(requests) if engine.prompt_text(i).startswith("<|im_start|>tools")
    ]
    return outcome | {
        "warnings": [line for r in log.buffer if not PROBE.search(line := r.getMessage())],
        "agents": sorted({request.agent for request in turns}),
        "turns": [
            {
                "last_message": r.message_starts[-2],
                "shared": common_length(r.prompt, turns[0].prompt),
            }
            for r in turns
        ],
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
