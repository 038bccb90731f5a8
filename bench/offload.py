"""Two models on a GPU that is too small for them, with lookahead and the CPU's share, and without.

python bench/offload.py [--folder DIR]

It writes each file in turn, about 22 GB, and runs `expert_cache.py` on it at a depth of 4,096: the
reference file under 8 GiB, and Flash-Next under 12 GiB. That one has 12 of its 48 layers, with the
speeds scaled, and a twentieth of its n-gram table, of which a token reads as many rows.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from reference_model import FLASH_NEXT, MODELS, first_layers, qwen4, write

SCALE, OPTIONS = 4, "--depth 4096 --tokens 768 --random --largest"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="for the files, which are then deleted")
    args = parser.parse_args()
    flash = qwen4(False, sizes=FLASH_NEXT, hashes=1_000_000, indexer_dim=128)
    runs = (
        ("reference", MODELS["qwen3.6-35b-a3b"](False), "8GiB", 1),
        ("flash-next", first_layers(flash, FLASH_NEXT[0] // SCALE), "12GiB", SCALE),
    )
    failed = False
    for name, recipe, memory, scale in runs:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            write(path := Path(folder, f"{name}.gguf"), recipe)
            print(f"{name} under --memory {memory}", flush=True)
            command = [sys.executable, Path(__file__).with_name("expert_cache.py"), path]
            options = f"--memory {memory} --scale {scale} {OPTIONS}"
            failed |= bool(subprocess.run([*command, *options.split()], check=False).returncode)
    sys.exit(failed)


if __name__ == "__main__":
    main()
