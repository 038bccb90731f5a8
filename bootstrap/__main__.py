"""`python3 -m bootstrap`, which `make run` and `make test` call."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

import bootstrap
from bootstrap import CLONE, InstallError, environment, sources


def main() -> int:
    parser = argparse.ArgumentParser(bootstrap.COMMAND, description=bootstrap.__doc__)
    parser.add_argument("--dev", action="store_true", help="also what the tests and lint need")
    parser.add_argument(
        "--torch",
        metavar="BUILD",
        help="the build of torch: the one that fits (auto), whichever is there or pip picks (any), "
        "or one such as cpu, cu126, cu130 or rocm7.2",
    )
    parser.add_argument(
        "--torch-index", metavar="URL", help="PyTorch's index or a mirror, up to the build's name"
    )
    given, venv = parser.parse_args(), CLONE / ".venv"
    if Path(sys.prefix).resolve() != venv.resolve():
        python = environment.create(venv)
        return subprocess.call([python, "-m", "bootstrap", *sys.argv[1:]], cwd=CLONE)

    from bootstrap import packages  # from here on, Python is new enough for mag

    os.environ.update(sources.uv_settings_for_pip())
    environment.add_pip()
    packages.install(given.torch, given.torch_index, dev=given.dev)
    for line in packages.unused_gpus():
        print(line, flush=True)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InstallError as error:
        sys.exit(f"mag is not installed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
