"""Speed with every matrix in one type, against llama.cpp's. It prints a row of Markdown a type.

    python bench/weight_types.py [TYPE ...] [--peer PYTHON]

The model is dense, with 1.7B random weights: 8 of Qwen3.6's layers at width 2,048, with an MLP of
8,192. `--peer` names an interpreter that has llama-cpp-python, if this one does not.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import reference_model as reference
from reference_model import F32, LOW_BITS, Kind

USUAL = "Q4_K", "IQ3_XXS", "Q2_K", "IQ2_XS"
SIZES = 8, 2048, 16, 2, 16, 32, 8192, 0, 0
WORK = "--depth=256", "--tokens=64"


def write(path: Path, kind: Kind) -> None:
    recipe = reference.qwen(False, sizes=SIZES)
    tensors = [s if s.kind == F32 else s._replace(kind=kind) for s in recipe.tensors]
    reference.write(path, recipe._replace(tensors=tensors))


def output_of(*command: str | Path) -> bytes:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", default=USUAL, metavar="TYPE")
    parser.add_argument("--peer", default=sys.executable, metavar="PYTHON")
    args, known = parser.parse_args(), ["Q4_K", *(kind.name for kind in LOW_BITS)]
    if not set(args.types) <= set(known):
        parser.error(f"the types are {', '.join(known)}")
    print("| Type | File, MB | Decode tok/s | llama.cpp | Prefill tok/s | llama.cpp |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.types:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, f"dense-{name}.gguf"), Kind[name])
            bench = "-m", "mag", "bench", path, *WORK, "--untuned", "--disk=off", "--json"
            (ours,) = json.loads(output_of(sys.executable, *bench))
            script = Path(__file__).with_name("peer_speed.py")
            theirs = json.loads(output_of(args.peer, script, path, *WORK))
            cells = [name, f"{path.stat().st_size / 1e6:.0f}"]
        cells += [f"{each['decode_tok_s']:.1f}" for each in (ours, theirs)]
        cells += [f"{each['prefill_tok_s']:.0f}" for each in (ours, theirs)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
