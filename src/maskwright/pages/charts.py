"""The numbers behind a page's curves and its confusion matrix."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.schema.plan import Plan
from maskwright.schema.scores import Scores

_MOST_POINTS = 300
_MOST_IN_MATRIX = 24


def curves(metrics: Path, plan: Plan) -> list[dict[str, Any]]:
    """For each of the loss and the validation score: lines in a square of 100, in which every stage is equally wide."""
    rows = []
    for line in metrics.read_bytes().splitlines() if metrics.is_file() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    ends = np.cumsum([0, *(stage.steps for stage in plan.stages)])
    charts = []
    for key, title, scale in (("loss", "Training loss", 1), ("val_miou", "mIoU on validation tiles", 100)):
        points = [(row["step"], scale * row[key]) for row in rows if row.get(key) is not None]
        if not points:
            continue
        steps, values = map(np.array, zip(*points[::-1][:: math.ceil(len(points) / _MOST_POINTS)][::-1], strict=True))
        low, high = _range(0 if key == "loss" else values.min(), values.max())
        x, y = np.array(np.interp(steps, ends, np.linspace(0, 100, len(ends)))), 100 * (high - values) / (high - low)
        stage = np.searchsorted(ends, steps) * (key == "loss")  # Each stage has a loss of its own.
        lines = [list(zip(x[stage == own].round(2), y[stage == own].round(2), strict=True)) for own in np.unique(stage)]
        ticks = [f"{tick:.3g}" for tick in (high, (high + low) / 2, low)]
        charts.append(
            {"title": title, "lines": lines, "dots": len(steps) < 20, "ticks": ticks, "last": f"{values[-1]:.3g}"}
        )
    return charts


def _range(least: float, most: float) -> tuple[float, float]:
    unit = 10 ** math.floor(math.log10(most - least)) / 2 if most > least else 1
    return (math.floor(least / unit) * unit, (math.floor(most / unit) + 1) * unit)


def confusion(scores: Scores) -> tuple[list[int], np.ndarray]:
    """The classes that are shown, at most the largest few, and their shares of each true class's pixels."""
    pixels = np.array([item.pixels for item in scores.classes])
    scored = [at for at in np.argsort(-pixels, kind="stable").tolist() if scores.classes[at].iou is not None]
    shown = sorted(scored[:_MOST_IN_MATRIX])
    return shown, (np.array(scores.confusion) / pixels.clip(min=1)[:, None])[np.ix_(shown, shown)]
