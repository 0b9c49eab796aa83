"""The README's plot of accuracy against training time, from every budget that `peers.py` has finished.

python benchmarks/plot.py runs/peers docs/accuracy.png
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "camvid": ("Streets (CamVid)", "mIoU"),
    "nuclei": ("Nuclei (DSB 2018)", "object F1"),
    "hippocampus": ("MRI (Hippocampus)", "Dice"),
}
TOOLS = {
    "maskwright": ("Maskwright", "#0b6bcb"),
    "lightly-linear": ("LightlyTrain", "#c25700"),
    "smp": ("smp", "#6b6b6b"),
    "stardist": ("StarDist", "#c25700"),
    "monai": ("MONAI", "#c25700"),
}
MIN_SPAN = 10
"""In points, so that noise does not look like a lead."""


def curves(runs: Path, name: str) -> dict[str, list[tuple[float, float]]]:
    """By tool: minutes and test scores."""
    found = defaultdict(list)
    for path in runs.glob(f"*-minutes/{name}-*/row.json"):
        row, tool = json.loads(path.read_text()), path.parent.name.partition("-")[2]
        if "score" in row and tool in TOOLS:
            found[tool].append((row["seconds"] / 60, row["score"]))
    return {tool: sorted(points) for tool, points in found.items()}


def main(runs: Path, out: Path) -> None:
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    for axes, (name, (title, metric)) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for tool, points in curves(runs, name).items():
            label, color = TOOLS[tool]
            axes.plot(*zip(*points, strict=True), "o-", color=color, markersize=4)
            axes.annotate(label, points[-1], (0, 6), textcoords="offset points", ha="center", color=color)
        axes.margins(y=0.25)
        low, high = axes.get_ylim()
        padding = max(MIN_SPAN - (high - low), 0) / 2
        axes.set_ylim(low - padding, high + padding)
        axes.set(title=title, ylabel=f"Test {metric}", xlabel="Minutes on 2 CPU cores", xlim=(0, 6.2))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
