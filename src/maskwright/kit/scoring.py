"""Handing a step's prediction to the caller's metrics, of whatever kind they are."""

from collections import OrderedDict
from typing import Any

from torch import Tensor

from maskwright.kit.arguments import wrong
from maskwright.kit.metrics import ConfusionMatrix, PerImageIoU

_WANTED = "a function of prediction and target, an object with update(prediction, target), or a list or dict of these"


def named_metrics(metric: Any) -> dict[str, Any]:
    """In a list, each has the name of its function or class, and a second of that name gets its place added."""
    if metric is None:
        return {}
    if isinstance(metric, dict) and type(metric).update in (dict.update, OrderedDict.update):
        named = dict(metric)
    else:
        named = {}
        for place, one in enumerate(metric if isinstance(metric, list | tuple) else [metric]):
            name = getattr(getattr(one, "func", one), "__name__", type(one).__name__)
            named[f"{name}_{place}" if name in named else name] = one
    for one in named.values():
        if isinstance(one, type) or not (callable(one) or hasattr(one, "update")):
            raise wrong("metric", one, _WANTED)
    return named


def apply_metrics(metrics: dict[str, Any], prediction: Tensor, target: Any, ignored: tuple[int, ...]) -> dict[str, Any]:
    """Gives what the plain functions return. The kit's own metrics take over the `ignored` values that are no class."""
    if metrics and target is None:
        raise ValueError("a metric needs a target, and the batch has none; pass (inputs, target)")
    values = {}
    for name, metric in metrics.items():
        if isinstance(metric, ConfusionMatrix | PerImageIoU):
            metric._also_ignore(ignored)
        if hasattr(metric, "update"):
            metric.update(prediction, target)
        else:
            values[name] = metric(prediction, target)
    return values
