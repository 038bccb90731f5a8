"""A `Replica` in the process that Ray Serve gives it."""

import logging
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import ray
from ray import serve
from ray.serve._private import replica as serve_replica

from mag.cluster.replica import Replica
from mag.engine import EngineOptions
from mag.engine.errors import one_line
from mag.engine.governor.limits import usual_file
from mag.errors import MagError
from mag.hardware import number_gpus_by_bus, usable_threads
from mag.hardware.core_shares import core_shares
from mag.hardware.limits import cpu_quota
from mag.kernels.backends import select
from mag.system.host import allowed_cpus
from mag.system.sharing import pin_process
from mag.version import __version__

CAUSE = "mag could not start: "  # marks the line that the front picks from Ray's traceback

VARIABLES = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program would starve a replica
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # nothing here blocks, and a hop takes time
    # A replica sees all of its box's GPUs, so that it calls its own what `mag hardware` there does.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
}

_SWITCH_SECONDS = 0.0005  # the engine waits at most this long for the GIL after a step


class Actor(Replica):
    """Serve sends it no request before its constructor has returned, with the model loaded."""

    async def __init__(  # type: ignore[misc]
        self, version: str, options: EngineOptions, names: Sequence[str], cpus: int
    ) -> None:
        box = _box()
        try:
            if version != __version__:
                raise MagError(f"it has mag {__version__}, and the front has {version}")
            _listen_only_at_the_node()
            sys.setswitchinterval(_SWITCH_SECONDS)
            context = serve.get_replica_context()
            options = replace(options, limits=usual_file())
            options = _on_cpus(options, cpus, context.rank.local_rank) if cpus else _on_gpu(options)
            super().__init__(context.replica_id.unique_id, box, options)
            logging.getLogger("mag").setLevel(logging.INFO)
            logging.getLogger("mag").addHandler(self.outbox)
            await self.start(names)
        except Exception as error:
            raise RuntimeError(f"{CAUSE}on {box}, {one_line(error)}") from error

    async def __del__(self) -> None:
        """Serve awaits it, also after a constructor that failed."""
        if hasattr(self, "_app"):
            await self.stop()


def _box() -> str:
    """The machine's name, or its address if another of the cluster has that name too."""
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    own = nodes[ray.get_runtime_context().get_node_id()]
    name, address = own["NodeManagerHostname"], own["NodeManagerAddress"]
    twins = (node for node in nodes.values() if node["NodeManagerHostname"] == name)
    return str(address if any(twin["NodeManagerAddress"] != address for twin in twins) else name)


def _listen_only_at_the_node() -> None:
    """Serve opens a port in each replica on every interface, and has no setting for that."""
    add_port, address = serve_replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    own = f"[{address}]:0" if ":" in address else f"{address}:0"
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, own)


def _on_gpu(options: EngineOptions) -> EngineOptions:
    number_gpus_by_bus()
    (given,) = ray.get_runtime_context().get_accelerator_ids()["GPU"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
    index = visible.split(",").index(given) if visible else given
    return replace(options, device=select.device_at(int(index)))


def _on_cpus(options: EngineOptions, cpus: int, place: int) -> EngineOptions:
    """Ray counts CPUs but binds none, and threads that spin must not share theirs."""
    there = int(min(len(allowed_cpus()), cpu_quota() or math.inf))
    shares = core_shares(max(1, min(there // cpus, usable_threads())))
    pin_process(shares[place % len(shares)])
    return replace(options, device="cpu", label=f"cpu#{place + 1}" if place else "")
