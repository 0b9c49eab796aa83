"""The optimizer of a stage."""

from typing import Any, NamedTuple

import torch
from torch import nn

from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Stage
from maskwright.training.muon import Muon

_BETAS = (0.9, 0.99)


class _Group(NamedTuple):
    lr_scale: float
    decays: bool
    orthogonal: bool


def make_optimizer(model: Segmenter, stage: Stage) -> torch.optim.Optimizer:
    """Over the weights that are not frozen. Biases and norms have no weight decay."""
    encoder_scale = stage.encoder_rate / stage.rate if stage.rate else 0.0
    lr_scales = model.family.lr_scales(model, encoder_scale)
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
