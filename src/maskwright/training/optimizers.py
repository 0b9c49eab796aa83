"""The optimizer of a stage: AdamW, or Muon for convolutions, which torch's own Muon does not take."""

from inspect import unwrap
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Stage
from maskwright.support.console import say

_MOMENTUM = 0.9
_GRADIENT_WEIGHT = 0.1
"""Of each gradient in the momentum."""
_ADAMW_RMS = 0.2
"""Updates are made about as large as AdamW's, so that one learning rate serves both."""
_NEWTON_SCHULZ_STEPS = 4
_NEWTON_SCHULZ_TERMS = (3.4445, -4.775, 2.0315)
_MIN_SQUARED_NORM = 1e-14
_BETAS = (0.9, 0.99)
_adamw_step = unwrap(torch.optim.AdamW.step)


class AdamW(torch.optim.AdamW):
    """torch's, without the wrappers that keep its compiler out. They import that, which takes as long as torch itself."""

    add_param_group = unwrap(torch.optim.AdamW.add_param_group)
    zero_grad = unwrap(torch.optim.AdamW.zero_grad)
    state_dict = unwrap(torch.optim.AdamW.state_dict)
    load_state_dict = unwrap(torch.optim.AdamW.load_state_dict)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        return _adamw_step(self, closure)


class Muon(AdamW):
    """AdamW, except in groups marked `orthogonal`, whose momentum is made near-orthogonal before it is applied.

    Small convolutional networks learn several times as fast this way.
    """

    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._step_supports_amp_scaling = False  # A gradient scaler must unscale before this step, not inside it.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group.get("orthogonal"):
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if weights:
                    self._update(weights, group["lr"], group["weight_decay"])
        return _adamw_step(self, closure)

    def _update(self, weights: list[Tensor], lr: Any, weight_decay: float) -> None:
        """The gradients are used up, so that AdamW passes over these weights. In a CUDA graph, `lr` is a tensor."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients = [cast(Tensor, weight.grad) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, _GRADIENT_WEIGHT)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)  # Nesterov's.
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        # With the channels last, as they lie in memory, so that nothing is copied.
        updates = orthogonalise([gradient.movedim(1, -1).flatten(1) for gradient in gradients], lr)
        for weight, update in zip(weights, updates, strict=True):
            channels_last = weight.movedim(1, -1)
            channels_last.add_(update.reshape(channels_last.shape), alpha=-_ADAMW_RMS * max(update.shape) ** 0.5)
            weight.grad = None


def orthogonalise(matrices: list[Tensor], scale: float | Tensor = 1.0) -> list[Tensor]:
    """Newton-Schulz steps, which move every singular value close to `scale`.

    They run on each matrix's Gram matrix, which is far smaller than a kernel, and on all of one size at once.
    """
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    results = list(matrices)
    for rows in {len(matrix) for matrix in wide}:
        places = [place for place, matrix in enumerate(wide) if len(matrix) == rows]
        factors = scale * _whitening(torch.stack([wide[place] @ wide[place].T for place in places]))
        for place, factor in zip(places, factors, strict=True):
            result = factor @ wide[place]
            results[place] = result if wide[place] is matrices[place] else result.T
    return results


def _whitening(grams: Tensor) -> Tensor:
    """For each `x @ x.T`, what the steps multiply `x` by."""
    constant, linear, square = _NEWTON_SCHULZ_TERMS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + _MIN_SQUARED_NORM
    grams = grams / squared_norms
    factors = None
    for left in reversed(range(_NEWTON_SCHULZ_STEPS)):
        step = torch.baddbmm(grams, grams, grams, beta=linear, alpha=square)
        step.diagonal(dim1=1, dim2=2).add_(constant)
        factors = step if factors is None else step @ factors
        if left:
            grams = step @ grams @ step
    assert factors is not None
    return factors * squared_norms.rsqrt()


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
    if stage.optimizer == "muon" and not any(group.orthogonal for group in grouped):
        say("  warning: the optimizer `muon` has no effect: it takes none of these weights, so AdamW trains them.")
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
    return AdamW(groups, **settings)
