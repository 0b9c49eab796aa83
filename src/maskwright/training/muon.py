"""Muon for convolutions, which torch's own does not take."""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEW_SHARE = 0.1
"""Of each gradient in the momentum."""
_ADAMW_RMS = 0.2
"""Updates are made about as large as AdamW's, so that one rate serves both."""
_NEWTON_SCHULZ_STEPS = 4


class Muon(torch.optim.AdamW):
    """AdamW, except in groups marked `orthogonal`, whose momentum is made near-orthogonal before it is applied.

    Small convolutional networks learn several times as fast this way.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._dtype = dtype
        self._step_supports_amp_scaling = False  # A gradient scaler must unscale before this step, not inside it.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group.get("orthogonal"):
                for weight in group["params"]:
                    self._update(weight, group["lr"], group["weight_decay"])
        adamw_step: Any = torch.optim.AdamW.step
        # Once any AdamW exists, its `step` is wrapped to run the hooks, which this class's own `step` has done.
        if getattr(adamw_step, "hooked", False):
            adamw_step = adamw_step.__wrapped__
        return adamw_step(self, closure)

    def _update(self, weight: Tensor, lr: float, weight_decay: float) -> None:
        """The gradient is used up, so that AdamW passes over this weight."""
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(weight.grad, _NEW_SHARE)
        nesterov = weight.grad.lerp(momentum, _MOMENTUM)
        update = _orthogonalise(nesterov.flatten(1).to(self._dtype))
        size = _ADAMW_RMS * max(update.shape) ** 0.5
        weight.mul_(1 - lr * weight_decay)
        weight.add_(update.reshape(weight.shape), alpha=-lr * size)
        weight.grad = None


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
