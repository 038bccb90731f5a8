"""Joins a Ray cluster, or starts one on this machine that nothing else can reach."""

import contextlib
import importlib.util
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from mag.errors import MagError, cause_of

LOCAL = "local"

_QUIET = {"configure_logging": False, "log_to_driver": False}
_CONNECT_SECONDS = 5.0


def import_ray(address: str) -> None:
    """Ray reads its settings from the environment as it is imported, so nothing else does that."""
    if not all(map(importlib.util.find_spec, ("ray", "fastapi", "mmh3"))):  # with Serve's own
        raise MagError("--cluster needs Ray Serve: install mag with its extra, mag-engine[cluster]")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # After the usual 0.1 s, the router would send a busy replica's conversation elsewhere.
    os.environ.setdefault("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "1")
    if address == LOCAL:
        os.environ.update(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray to loopback
            RAY_AUTH_MODE="token",  # or any account here could run code as this one
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
    import ray.serve

    ray._private.worker._worker_logs_enabled = False  # it prints errors despite `log_to_driver`
    for logger in map(logging.getLogger, ("ray", "ray.serve")):  # into mag's log
        logger.handlers.clear()
        logger.setLevel(logging.WARNING)
        logger.propagate = True


@contextlib.contextmanager
def connected(address: str) -> Iterator[Mapping[str, str]]:
    """After `import_ray`. It yields the variables that replicas need."""
    import ray

    with tempfile.TemporaryDirectory(prefix="mag-ray-", ignore_cleanup_errors=True) as folder:
        try:
            yield _start(Path(folder)) if address == LOCAL else _join(address)
        finally:
            ray.shutdown()


def _start(folder: Path) -> Mapping[str, str]:
    import ray

    # Without this file in its home, Ray asks cloud metadata services where it runs, even with
    # usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    home = {"HOME": str(Path.home())}
    os.environ.update(HOME=str(folder), PYTHONUSERBASE=site.getuserbase())
    try:
        ray.init(
            LOCAL,
            include_dashboard=False,
            object_store_memory=1 << 30,  # only requests pass through it
            _temp_dir=str(folder),
            **_QUIET,
        )
    except Exception as error:
        raise MagError(f"Ray did not start: {cause_of(error)}") from error
    finally:
        os.environ.update(home)
    return home


def _join(address: str) -> Mapping[str, str]:
    import ray

    host, _, port = address.rpartition(":")
    try:  # Ray itself would go on trying for minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        fix = "give the address that `ray start --head` printed"
        raise MagError(f"no Ray cluster answers at {address} ({cause_of(error)}): {fix}") from None
    try:
        ray.init(address, **_QUIET)
    except Exception as error:
        raise MagError(f"cannot join the Ray cluster at {address}: {cause_of(error)}") from error
    return {}
