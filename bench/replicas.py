"""Two replicas on a core each against one, under `mag bench --workload load`.

    python bench/replicas.py [MODEL] [--depth 1024] [--sessions 16] [--tokens 32]

It needs Linux's `taskset`, and two cores that nothing else uses.
"""

import argparse
import json
import subprocess
import sys

from mag.hardware.core_shares import core_shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in (("depth", 1024), ("sessions", 16), ("tokens", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    workload = [sizes.pop("model"), "--workload=load", *(f"--{k}={v}" for k, v in sizes.items())]
    cpus, rows = [str(min(share)) for share in core_shares(2)], []
    print("| Replicas | Total tok/s | First token | Cached |\n|--:|--:|--:|--:|")
    for count in (1, 2):
        command = ["taskset", "-c", ",".join(cpus[:count]), sys.executable, "-m", "mag", "bench"]
        command += [*workload, "--device=cpu", f"--replicas={count}", "--json"]
        (row,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        rows.append(row)
        figures = f"{row['total_tok_s']:.1f} | {row['median_ttft_s']:.2f} s | {row['cached']:.1%}"
        print(f"| {count} | {figures} |", flush=True)
    print(
        f"\nTwo replicas give {rows[1]['total_tok_s'] / rows[0]['total_tok_s']:.2f} times as much."
    )


if __name__ == "__main__":
    main()
