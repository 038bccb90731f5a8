"""`mag hardware`."""

from dataclasses import asdict

from mag.cli.console import print_json
from mag.cli.options import Json


def hardware(json: Json = False) -> None:
    """Show this machine's processors, memory and GPUs."""
    from mag.hardware import available_memory, describe
    from mag.tui import topology

    machine = describe()
    if json:
        print_json({"version": 1, **asdict(machine), "memory_available_bytes": available_memory()})
    else:
        for line in topology.tree(machine):
            print("".join(line))
