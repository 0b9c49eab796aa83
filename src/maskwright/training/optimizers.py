"""The optimizer and the learning rate of a stage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maskwright import kit
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Stage

_LAYER_DECAY = 0.85
_WARMUP = {"head": 0.03, "detail": 0.03, "whole": 0.06}
_DECAY_SHARE = 0.7


class Muon(torch.optim.AdamW):
    """AdamW, except in groups marked `orthogonal`, whose momentum is made near-orthogonal before it is applied.

    Small convolutional networks learn several times as fast this way. torch's own Muon takes no convolutions.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._dtype = dtype
        self._step_supports_amp_scaling = False  # A gradient scaler must unscale before this step, not inside it.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group.get("orthogonal") else ():
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 0.1), 0.9)
                update = _orthogonalise(ahead.flatten(1).to(self._dtype))
                size = 0.2 * max(update.shape) ** 0.5  # As large as AdamW's steps, so that one rate serves both.
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(
                    update.reshape(weight.shape), alpha=-group["lr"] * size
                )
                weight.grad = None
        # Once any AdamW exists, its `step` is wrapped to run the hooks, which this class's own `step` has done.
        adamw = torch.optim.AdamW.step
        return (adamw.__wrapped__ if getattr(adamw, "hooked", False) else adamw)(self, closure)  # type: ignore[attr-defined]


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Four Newton-Schulz steps, which bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _rate_scales(model: Segmenter, stage: Stage) -> dict[nn.Parameter, float]:
    """The rate of each encoder weight, as a share of the stage's rate."""
    share = stage.encoder_rate / stage.rate if stage.rate else 0.0
    if model.encoder is None:
        return {} if model.backbone is None else dict.fromkeys(model.backbone.parameters(), share)
    decay = _LAYER_DECAY if model.card.model.pretrained else 1.0
    vit = model.encoder.vit
    scales = dict.fromkeys(vit.parameters(), share * decay ** len(vit.blocks))
    for below_top, part in ((0, vit.norm), *enumerate(reversed(vit.blocks))):
        scales |= dict.fromkeys(part.parameters(), share * decay**below_top)
    return scales


def make_optimizer(model: Segmenter, stage: Stage, *, half: bool) -> torch.optim.Optimizer:
    """Over the weights that are not frozen. Biases and norms have no weight decay."""
    scales = _rate_scales(model, stage)
    hidden = stage.optimizer == "muon" and (model.network if model.card.model.head == "compact" else model.detail)
    matrices = (
        {p for name, p in hidden.named_parameters() if p.ndim > 1 and not name.startswith(("out.", "encoder."))}
        if hidden
        else set()
    )
    groups: dict[tuple[float, bool, bool], list[nn.Parameter]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            groups.setdefault((scales.get(weight, 1.0), weight.ndim > 1, weight in matrices), []).append(weight)
    listed = [
        {"params": weights, "lr_scale": scale, "weight_decay": stage.weight_decay * decays, "orthogonal": orthogonal}
        for (scale, decays, orthogonal), weights in groups.items()
    ]
    settings: dict[str, Any] = {"lr": stage.rate, "betas": (0.9, 0.99), "fused": True}
    if matrices:
        return Muon(listed, torch.bfloat16 if half else torch.float32, **settings)
    return torch.optim.AdamW(listed, **settings)


def make_schedule(stage: Stage) -> Callable[[int], float]:
    """A short warm-up, a hold, and a straight fall. A refit only falls."""
    falling = stage.steps if stage.refit else max(1, round(_DECAY_SHARE * stage.steps))
    fall = kit.polynomial(stage.rate, falling, power=1, end=stage.rate * stage.end_rate)
    return kit.warmup(lambda step: fall(step - (stage.steps - falling)), round(_WARMUP[stage.kind] * stage.steps))
