"""Draws docs/speed.svg from bench/results.json. Needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
PANELS = {"decode_tok_s": "Decode, tok/s", "prefill_tok_s": "Prefill, tok/s"}
SERIES = {"tuned": "mag", "llama.cpp": "llama.cpp"}


def main() -> None:
    results = json.loads((ROOT / "bench" / "results.json").read_text())["gpu"]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "mag"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
        for name, label in SERIES.items():
            rows = [row for row in results[name] if row["sessions"] == 1 and key in row]
            panel.plot([r["depth"] / 1024 for r in rows], [r[key] for r in rows], "o-", label=label)
        panel.set(
            title=title, xlabel="Depth, in units of 1,024 tokens", ylim=0, xticks=[4, 64, 192]
        )
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.suptitle(f"{results['model']}, on one {results['hardware']}", fontsize=10)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
