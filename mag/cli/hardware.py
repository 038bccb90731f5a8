"""`mag hardware`."""

from dataclasses import asdict, replace

from mag import paths
from mag.cli.console import print_json
from mag.cli.options import Json, with_settings
from mag.kernels.backends import select
from mag.settings import Settings


@with_settings("device")
def hardware(settings: Settings, json: Json = False) -> None:
    """Show this machine's processors, memory, GPUs and disk."""
    from mag.hardware import available_memory, describe_disk
    from mag.tui import topology

    machine = replace(select.machine_for(settings.device), disk=describe_disk(paths.models_dir()))
    if json:
        print_json({"version": 1, **asdict(machine), "memory_available_bytes": available_memory()})
    else:
        for line in topology.tree(machine):
            print("".join(line))
