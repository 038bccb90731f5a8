"""Draws docs/speed.svg and docs/load.svg from bench/results.json. Needs matplotlib."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
PANELS = {"decode_tok_s": "Decode, tok/s", "prefill_tok_s": "Prefill, tok/s"}


def speed(results: dict[str, Any]) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
        for name in ("mag", "llama.cpp"):
            rows = [row for row in results[name] if row["sessions"] == 1 and key in row]
            panel.plot([r["depth"] / 1024 for r in rows], [r[key] for r in rows], "o-", label=name)
        panel.set(
            title=title, xlabel="Depth, in units of 1,024 tokens", ylim=0, xticks=[4, 64, 192]
        )
        panel.grid(alpha=0.3)
    panels[0].legend()
    return figure


def load(results: dict[str, Any]) -> Figure:
    figure, panel = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
    points = {row["sessions"]: (row["agent_tok_s"], row["total_tok_s"]) for row in results["load"]}
    panel.plot(*zip(*points.values(), strict=True), "o-")
    for agents, point in points.items():
        panel.annotate(str(agents), point, xytext=(0, 7), textcoords="offset points", ha="center")
    panel.set(
        title="By number of agents, at 65,536 tokens",
        xlabel="Decode speed of each agent, tok/s",
        ylabel="tok/s in total",
        xlim=0,
        ylim=(0, 1.15 * max(total for _, total in points.values())),
    )
    panel.grid(alpha=0.3)
    return figure


def main() -> None:
    results = json.loads((ROOT / "bench" / "results.json").read_text())["gpu"]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "mag"}
    for draw in (speed, load):
        figure, path = draw(results), ROOT / "docs" / f"{draw.__name__}.svg"
        figure.suptitle(f"{results['model']}, on one {results['hardware']}", fontsize=10)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
