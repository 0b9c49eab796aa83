"""The numbers behind a page's curves and its confusion matrix."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.schema.plan import Plan
from maskwright.schema.scores import Scores, Verdict, Verdicts

_SIDE = 100
"""Of the square that a chart is drawn in."""
_MAX_POINTS = 300
_MIN_POINTS_WITHOUT_DOTS = 20
_MAX_IN_MATRIX = 24
_MAX_NAMED_POINTS = 5
_USUAL_STEPS = 4
"""Between the ticks of an axis."""
_ROUND_STEPS = (1, 2, 5, 10)


class _Metric(NamedTuple):
    key: str
    title: str
    scale: int
    min_step: float
    """Between ticks, so that noise on a flat curve is not blown up."""
    starts_at_zero: bool
    breaks_between_stages: bool


_METRICS = (
    # Each stage has a loss of its own.
    _Metric("loss", "Training loss", scale=1, min_step=0.001, starts_at_zero=True, breaks_between_stages=True),
    *(
        _Metric(key, f"{name} on validation tiles", 100, min_step=1, starts_at_zero=False, breaks_between_stages=False)
        for key, name in (("val_miou", "mIoU"), ("val_object_f1", "Object F1"))
    ),
)


class Chart(NamedTuple):
    title: str
    lines: list[list[tuple[float, float]]]
    """Points x and y, with y from the top. Every stage is equally wide."""
    dots: bool
    ticks: list[str]
    """From the top."""
    last: str


class Confusion(NamedTuple):
    shown: list[int]
    """Class indices: at most the largest few."""
    shares: np.ndarray
    """Of each true class's pixels. Rows are truth."""


class TradeOff(NamedTuple):
    line: list[tuple[float, float]]
    """False alarms to the right, and misses upwards."""
    as_scored: tuple[float, float]
    named: list[tuple[Verdict, tuple[float, float]]]
    """The few points whose flags are given."""
    most_missed: int
    most_false_alarms: int


def trade_off(verdicts: Verdicts) -> TradeOff | None:
    curve = verdicts.curve
    if not curve:
        return None
    shown = (*curve, verdicts.as_scored)
    most_missed = max(1, *(point.missed for point in shown))
    most_false_alarms = max(1, *(point.false_alarms for point in shown))

    def place(point: Verdict) -> tuple[float, float]:
        return round(_SIDE * point.false_alarms / most_false_alarms, 2), round(
            _SIDE * (1 - point.missed / most_missed), 2
        )

    evenly = np.linspace(0, len(curve) - 1, _MAX_NAMED_POINTS - 1).round().astype(int).tolist()
    named = [curve[index] for index in sorted({*evenly, curve.index(verdicts.fewest_errors)})]
    return TradeOff(
        line=list(map(place, curve)),
        as_scored=place(verdicts.as_scored),
        named=[(point, place(point)) for point in named],
        most_missed=most_missed,
        most_false_alarms=most_false_alarms,
    )


def curves(metrics: Path, plan: Plan) -> list[Chart]:
    """The loss and the validation score, as far as they were logged."""
    rows = _read_rows(metrics)
    stage_edges = np.cumsum([0, *(stage.steps for stage in plan.stages)])
    charts = []
    for metric in _METRICS:
        logged = [row for row in rows if row.get(metric.key) is not None]
        if logged:
            charts.append(_chart(metric, _thinned(logged), stage_edges))
    return charts


def _read_rows(metrics: Path) -> list[dict[str, Any]]:
    if not metrics.is_file():
        return []
    rows = []
    for line in metrics.read_bytes().splitlines():
        with suppress(ValueError):  # A line that a kill cut short.
            rows.append(json.loads(line))
    return rows


def _thinned(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Evenly spaced, and with the last among them."""
    stride = math.ceil(len(rows) / _MAX_POINTS)
    first = (len(rows) - 1) % stride
    return rows[first::stride]


def _chart(metric: _Metric, rows: list[dict[str, Any]], stage_edges: np.ndarray) -> Chart:
    steps = np.array([row["step"] for row in rows])
    values = np.array([metric.scale * row[metric.key] for row in rows])
    ticks = _ticks(0 if metric.starts_at_zero else values.min(), values.max(), metric.min_step)
    low, high = ticks[0], ticks[-1]
    x = np.interp(steps, stage_edges, np.linspace(0, _SIDE, len(stage_edges))).round(2)
    y = (_SIDE * (high - values) / (high - low)).round(2)

    line_of = np.searchsorted(stage_edges, steps) if metric.breaks_between_stages else np.zeros(len(steps))
    lines = [list(zip(x[line_of == line], y[line_of == line], strict=True)) for line in np.unique(line_of)]
    return Chart(
        title=metric.title,
        lines=lines,
        dots=len(steps) < _MIN_POINTS_WITHOUT_DOTS,
        ticks=[f"{tick:g}" for tick in reversed(ticks)],
        last=f"{values[-1]:.3g}",
    )


def _ticks(least: float, most: float, min_step: float) -> list[float]:
    """Round numbers around the values, from below: 0.12 to 0.87 gives 0, 0.2, ... 1."""
    wanted = max((most - least) / _USUAL_STEPS, min_step)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(multiple * power for multiple in _ROUND_STEPS if multiple * power >= wanted)
    last = math.ceil(most / step)
    first = min(math.floor(least / step), last - 1)
    if least >= 0 > first:
        first, last = 0, 1
    return [number * step for number in range(first, last + 1)]


def confusion(scores: Scores) -> Confusion:
    pixels = np.array([item.pixels for item in scores.classes])
    largest_first = np.argsort(-pixels, kind="stable").tolist()
    scored = [index for index in largest_first if scores.classes[index].iou is not None]
    shown = sorted(scored[:_MAX_IN_MATRIX])
    shares = np.array(scores.confusion) / pixels.clip(min=1)[:, None]
    return Confusion(shown, shares[np.ix_(shown, shown)])
