"""The hardware, versions and settings that go with a run's figures."""

import contextlib
import json
import platform
import sys
from dataclasses import asdict, replace
from importlib import metadata

from mag.bench.results import RunSetup
from mag.bench.targets import Local
from mag.engine import Snapshot
from mag.hardware.cpu import describe_cpu
from mag.kernels.backends import select
from mag.version import __version__

_SETTINGS = ("device", "kv", "activations", "memory")


def with_client(setup: RunSetup, device: str = select.HOST) -> RunSetup:
    """Adds this machine, without what would identify its cards."""
    machine = select.machine_for(device)
    described = json.loads(json.dumps(asdict(machine)))
    for gpu in described["gpus"]:
        del gpu["uuid"]
    parts = (
        machine.cpu.title,
        f"{machine.memory_limit_bytes / 2**30:.0f} GiB of RAM",
        *(gpu.name for gpu in machine.gpus),
        machine.system,
    )
    versions = {"mag": __version__, "python": platform.python_version(), **setup.versions}
    return replace(setup, hardware={"summary": "; ".join(parts), **described}, versions=versions)


def limits(snapshot: Snapshot) -> dict[str, object]:
    """Those of the governor's limits that can hold speed back."""
    given = snapshot.limits
    compute = given.compute if given.compute < 100 else None
    named = {"compute": compute, "temperature": given.temperature, "power": given.power}
    return {f"{name}_limit": value for name, value in named.items() if value is not None}


def local(target: Local) -> RunSetup:
    served, options = target.served, target.options
    settings = {"weights": served.quant, "context": served.context}
    settings |= {name: getattr(options, name) for name in _SETTINGS}
    settings |= limits(target.engine.snapshot)
    if options.quantize == "none":
        settings["activations"] = "f16"
    setup = with_client(RunSetup(served.id, settings=settings), options.device)
    versions = dict(setup.versions)
    for package in select.packages():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    drivers = (gpu["driver"] for gpu in setup.hardware["gpus"] if not gpu["software"])
    if driver := next(filter(None, drivers), setup.hardware["gpu_driver"]):
        versions["driver"] = driver
    return replace(setup, versions=versions)


def after(target: Local, setup: RunSetup, *, compared_kv: bool) -> RunSetup:
    """Adds what is known only once the model has run."""
    settings = dict(setup.settings)
    home = target.engine.snapshot.device or select.default_device()
    if settings["device"] == "auto":
        settings["device"] = home
    if compared_kv:
        del settings["kv"]
    if select.on_host(str(settings["device"])) or select.on_host(home):
        device = describe_cpu().title
    elif gpu := select.machine_for(home).gpu_of(home):
        device = gpu.name
    else:  # NVML can be missing where CUDA works
        device = sys.modules["torch"].cuda.get_device_name(home)
    status = target.engine.snapshot.model(setup.model)
    if status and status.tuning and not compared_kv:
        settings["tuned"] = f"{status.tuning.done} of {status.tuning.total} kernels"
    if status and status.layout:
        settings["layout"] = "; ".join(status.layout.lines)
    elif (replicas := len(target.engine.snapshot.devices)) > 1:
        settings["replicas"] = replicas
    return replace(setup, device=device, settings=settings)
