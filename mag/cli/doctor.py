"""`mag doctor`."""

from __future__ import annotations

import contextlib
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from mag import paths
from mag.cli.console import print_json
from mag.cli.meter import Meter
from mag.cli.options import Json, with_settings
from mag.errors import MagError, cause_of
from mag.kernels.backends import select
from mag.settings import Settings
from mag.tui import text
from mag.version import __version__

if TYPE_CHECKING:
    from mag.hardware import Machine
    from mag.kernels.runtime.backend import Backend

_LEAST_DISK = 1 << 30
_TICKET = "report it with this output; until then, try another --device"
_UNUSED = "report it with this output; mag still serves, with the default kernel in its place"


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    subject: str
    found: str
    mend: str | None = None  # only for a failure


@with_settings("device", "activations")
def doctor(settings: Settings, json: Json = False) -> None:
    """Check the driver, compiler, backend and kernels. A failure comes with a fix."""
    findings = []
    for finding in _findings(settings):
        findings.append(finding)
        if not json:
            _print(finding)
    sound = not any(finding.mend for finding in findings)
    if json:
        print_json({"version": 1, "ok": sound, "findings": [asdict(one) for one in findings]})
    raise typer.Exit(0 if sound else 1)


def _print(finding: Finding) -> None:
    mark = "FAIL" if finding.mend else "ok"
    print(f"{mark:4} {finding.subject:9} {text.one_line(finding.found)}", flush=True)
    if finding.mend:
        print(f"{'':4} {'mend':9} {text.one_line(finding.mend)}", flush=True)


def _findings(settings: Settings) -> Iterator[Finding]:
    from importlib import metadata

    machine = select.machine_for(settings.device)
    versions = [f"mag {__version__}", f"Python {platform.python_version()}"]
    for package in (*select.packages(), "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    cpu = machine.cpu
    yield Finding("versions", ", ".join(versions))
    yield Finding("system", f"{machine.system}, {text.size(machine.memory_limit_bytes)} of RAM")
    yield Finding("CPU", f"{cpu.title}, {' '.join(cpu.vector_units)}")
    yield from _folders()
    yield from _drivers(machine)
    yield from _passed_over(machine, settings.device)
    if len(names := settings.device.split(",")) > 1:
        yield _attempt("devices", lambda: _distinct(names))
    for spec in select.SPECS:
        yield from starmap(_attempt, spec.checks().items())
    for device in dict.fromkeys(settings.device.split(",")):
        yield from _backend(device, settings)


def _folders() -> Iterator[Finding]:
    folders = {"cache": paths.cache_dir(), "data": paths.data_dir(), "state": paths.state_dir()}
    for name, folder in folders.items():
        shown, mend = (
            str(folder).replace(str(Path.home()), "~", 1),
            "set MAG_HOME to another folder",
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            yield Finding(name, f"{shown}: {error.strerror}", f"make it writable, or {mend}")
            continue
        free = shutil.disk_usage(folder).free
        full = f"free some of that disk, or {mend}" if free < _LEAST_DISK else None
        yield Finding(name, f"{shown}, {text.size(free)} free", full)


def _drivers(machine: Machine) -> Iterator[Finding]:
    from mag.hardware.usable import installed_torch

    if not machine.gpus:
        yield Finding("driver", "no GPU is visible")
    if cards := [f"{gpu.name} ({gpu.capability})" for gpu in machine.gpus if gpu.through_torch]:
        kits = {"CUDA": installed_torch().cuda, "ROCm": installed_torch().rocm}
        built = [f"{kit} {version[0]}.{version[1]}" for kit, version in kits.items() if version]
        yield Finding("driver", ", ".join([str(machine.gpu_driver), *cards, *built]))
    for gpu in machine.gpus:
        if not gpu.through_torch:
            left = gpu.drawback and f"used only by name, since {gpu.drawback}"
            parts = (gpu.driver, f"{gpu.name} ({gpu.device})", left)
            yield Finding("driver", ", ".join(filter(None, parts)))


def _passed_over(machine: Machine, device: str) -> Iterator[Finding]:
    """It is a failure where a faulty setup leaves `auto` with the CPU."""
    from mag.hardware import torch_builds, usable_gpus

    stranded = device == "auto" and not usable_gpus(machine.gpus)
    for card in machine.passed_over:
        if stranded and card.obstacle.broken_setup:
            yield Finding("GPU", card.cause, card.obstacle.fix)
        else:
            yield Finding("GPU", str(card))
    second_best = any(card.runs_as for card in machine.passed_over)
    if stranded and machine.passed_over and (command := torch_builds.command_for_a_gpu()):
        yield Finding("torch", "another build of it can use a GPU here", f"run {command}")
    elif second_best and (command := torch_builds.command_for_a_gpu(cuda_only=True)):
        yield Finding("torch", f"for the build that suits the GPU, run {command}")


def _distinct(devices: list[str]) -> str:
    select.require_distinct(devices)
    return ", ".join(devices)


def _backend(device: str, settings: Settings) -> Iterator[Finding]:
    from mag.kernels.checks import verdicts

    opened: list[Backend] = []

    def start() -> str:
        opened.append(
            select.open_backend(device, "f16" if settings.activations == "f16" else "auto")
        )
        return f"{opened[0].name}: {opened[0].fingerprint}"

    yield _attempt("backend", start)
    if not opened:
        return
    yield from starmap(Finding, opened[0].remarks().items())
    results, count = [], verdicts.count(opened[0])
    with contextlib.closing(opened[0]), Meter() as meter:
        for verdict in verdicts.verdicts(opened[0]):
            results.append(verdict)
            meter.show("checking kernels", len(results) / count)
    errors = [result.error or 0 for result in results if result.passed]
    worst = f", the worst within {max(errors):.1%}" if errors else ""
    summary = f"{len(errors)} of {len(results)} cases match the reference{worst}"
    failed = [result for result in results if not result.passed]
    mend = _UNUSED if all(result.rival for result in failed) else _TICKET
    yield Finding("kernels", summary, mend if failed else None)
    for result in failed:
        problem = (
            result.fault
            or f"off by {100 * (result.error or 0):.3g}% (limit {100 * result.limit:.3g}%)"
        )
        mend = f"delete {paths.cache_dir()} to compile it again; if it still fails, {_TICKET}"
        yield Finding("kernel", f"{result.name}: {problem}", _UNUSED if result.rival else mend)


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    """mag's own errors end with their mend."""
    try:
        return Finding(subject, check())
    except MagError as error:
        found, _, mend = str(error).rpartition(": ")
        return Finding(subject, found or mend, mend if found else _TICKET)
    except Exception as error:
        return Finding(subject, cause_of(error), _TICKET)
