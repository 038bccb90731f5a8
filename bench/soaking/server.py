"""The `mag serve` under test, and the books of what was seen of it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from mag.hardware.nvml import system_nvml
from soaking.asks import Json

PATIENCE = 300  # seconds; only a hang takes so long
PEOPLE = {"ann": "", "bob": "--weight 2", "cy": "--max-running 3", "di": ""}


class Server:
    def __init__(self, home: Path, options: list[str]) -> None:
        """It serves the tables of the config.toml in `home`."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        environment = {k: v for k, v in os.environ.items() if not k.startswith("MAG_")}
        environment |= {"MAG_HOME": str(home)}
        mag = [sys.executable, "-m", "mag"]
        place = {"env": environment, "cwd": Path(__file__).resolve().parents[2]}
        self.keys = [
            subprocess.run(
                [*mag, "keys", "add", name, *limits.split()],
                capture_output=True,
                check=True,
                **place,
            )
            .stdout.decode()
            .strip()
            for name, limits in PEOPLE.items()
        ]
        with (home / "output").open("w") as output:
            command = [*mag, "serve", "--port", port, *options]
            self.process = psutil.Popen(command, stdout=output, stderr=output, **place)
        self.home, self.url, self.on_gpu = home, f"http://127.0.0.1:{port}", False
        self.http = self.client()
        self.failures: Counter[str] = Counter()
        self.count: Counter[str] = Counter()

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)

    def key_of(self, agent: int) -> dict[str, str]:
        """The people share the agents out. A request without a key is the owner's."""
        return {"authorization": f"Bearer {self.keys[agent % len(self.keys)]}"}

    def check(self, holds: object, failure: str) -> None:
        if not holds:
            self.failures[failure] += 1

    async def status(self) -> Json:
        return (await self.http.get("/mag/status")).raise_for_status().json()

    async def command(self, kind: str, **fields: object) -> bool:
        """False if it was refused, as for a session that has gone, or a cap below the weights."""
        response = await self.http.post("/mag/commands", json={"kind": kind, **fields})
        self.check(response.status_code in (200, 400), f"{kind} got {response.status_code}")
        self.count[f"command_{kind}"] += response.is_success
        return response.is_success

    async def wait(self, condition: Callable[[Json], object]) -> Json:
        async with asyncio.timeout(PATIENCE):
            while self.process.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(httpx.ConnectError):
                    if condition(status := await self.status()):
                        return status
                    if errors := [model["error"] for model in status["models"] if model["error"]]:
                        raise RuntimeError(errors[0])
                await asyncio.sleep(0.1)
        raise RuntimeError("the server has ended")

    async def unload(self) -> Json:
        await self.command("unload")
        return await self.wait(lambda s: {m["state"] for m in s["models"]} == {"unloaded"})

    def cpu_seconds(self) -> float:
        """Tells a slow server from a busy machine."""
        return sum(self.process.cpu_times()[:2])

    def driver(self) -> int:
        """The server's memory on GPUs, or all that is in use there if the driver omits it."""
        nvml, own, used = system_nvml(), 0, 0
        for index in range(nvml.ask("DeviceGetCount") or 0) if self.on_gpu else ():
            card = nvml.ask("DeviceGetHandleByIndex", index)
            users = nvml.ask("DeviceGetComputeRunningProcesses", card) or ()
            own += sum(user.usedGpuMemory or 0 for user in users if user.pid == self.process.pid)
            used += getattr(nvml.ask("DeviceGetMemoryInfo", card), "used", 0)
        return own or used

    def stop(self) -> str:
        """Gives its log."""
        with contextlib.suppress(psutil.Error):
            self.process.terminate()
            self.process.wait(60)
        with contextlib.suppress(psutil.Error):
            self.process.kill()
        self.check(self.process.wait() == 0, "the server did not stop cleanly")
        paths = [*self.home.glob("state/*.log*"), self.home / "output"]
        log = "".join(path.read_text() for path in paths)
        self.check("Traceback" not in log, "the log has a traceback")
        return log
