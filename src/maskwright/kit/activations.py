"""Whether a model gives logits or probabilities. With a sigmoid, the two have other thresholds."""

import torch
from torch import Tensor, nn

_EPSILON = 1e-7
_ROUNDING = 1e-5
"""Resizing can take a probability this far past its range."""


def as_logits(probabilities: Tensor, multi_label: bool = False) -> Tensor:
    """Of a sigmoid's one channel or `multi_label` ones, or of a softmax's several."""
    probabilities = probabilities.float()
    if multi_label or probabilities.shape[1] == 1:
        return torch.logit(probabilities, _EPSILON)
    return probabilities.clamp(min=_EPSILON).log()


def ends_in_sigmoid(model: nn.Module) -> bool:
    """As far as a chain of Sequentials shows."""
    while type(model).forward is nn.Sequential.forward and list(model.children()):
        *_, model = model.children()
    return isinstance(model, nn.Sigmoid)


def _leaves_unit_range(output: Tensor) -> bool:
    return bool(((output < -_ROUNDING) | (output > 1 + _ROUNDING)).any())


class Activation:
    """What is known of a model's outputs. Those for a sigmoid are logits for sure once one lies outside 0 to 1."""

    def __init__(self, from_logits: bool | None) -> None:
        self.from_logits = from_logits

    def watch(self, output: Tensor, multi_label: bool = False) -> None:
        """It waits for the device, but only until the answer is known."""
        is_for_softmax = output.shape[1] > 1 and not multi_label
        if self.from_logits is None and (is_for_softmax or output.is_meta or _leaves_unit_range(output)):
            self.from_logits = True

    def require_known(self) -> None:
        if self.from_logits is None:
            raise ValueError(
                "the model's output lies from 0 to 1, so it may be a probability or a logit; "
                "pass from_logits=False if the model ends in a sigmoid, and else from_logits=True"
            )

    def threshold(self, output: Tensor) -> float:
        """Above this, a channel means that its class is there."""
        self.watch(output, multi_label=True)
        self.require_known()
        return 0.0 if self.from_logits else 0.5
