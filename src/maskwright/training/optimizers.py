"""The optimizer and the learning rate of a stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from maskwright import kit
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Leg, Stage
from maskwright.training.muon import Muon

_BETAS = (0.9, 0.99)
_Schedule = Callable[[int], float]


class _Group(NamedTuple):
    lr_scale: float
    decays: bool
    orthogonal: bool


def make_optimizer(model: Segmenter, stage: Stage) -> torch.optim.Optimizer:
    """Over the weights that are not frozen. Biases and norms have no weight decay."""
    encoder_share = stage.encoder_rate / stage.rate if stage.rate else 0.0
    lr_scales = model.family.lr_scales(model, encoder_share)
    for_muon = model.family.muon_weights(model) if stage.optimizer == "muon" else set()
    grouped: dict[_Group, list[nn.Parameter]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            group = _Group(lr_scales.get(weight, 1.0), decays=weight.ndim > 1, orthogonal=weight in for_muon)
            grouped.setdefault(group, []).append(weight)
    groups = [
        {
            "params": weights,
            "lr_scale": group.lr_scale,
            "weight_decay": stage.weight_decay if group.decays else 0.0,
            "orthogonal": group.orthogonal,
        }
        for group, weights in grouped.items()
    ]
    settings: dict[str, Any] = {"lr": stage.rate, "betas": _BETAS, "fused": True}
    if for_muon:
        return Muon(groups, **settings)
    return torch.optim.AdamW(groups, **settings)


def make_schedule(stage: Stage) -> _Schedule:
    """From a step to its rate: a short warm-up, a hold, and a fall that is straight between its bends."""
    end = stage.rate * stage.end_rate
    first, *later = stage.legs
    lr = _falling(stage.rate, first, end)
    for leg in later:
        lr = _joined(lr, leg.start, _falling(lr(leg.start), leg, end))
    return kit.warmup(lr, stage.warmup_steps)


def _falling(start: float, leg: Leg, end: float) -> _Schedule:
    fall = kit.polynomial(start, leg.length - leg.start, power=1, end=end)
    return lambda step: fall(step - leg.start)


def _joined(before: _Schedule, bend: int, after: _Schedule) -> _Schedule:
    return lambda step: before(step) if step < bend else after(step)
