"""Finding the logits in what a model returns, and the classes in those."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.kit.arguments import described

_INTERPOLATIONS = {2: "bilinear", 3: "trilinear"}
"""By the number of a map's sides."""


def has_named_logits(output: Any) -> bool:
    """As Hugging Face's models return them, often at a quarter of the input's size."""
    if isinstance(output, Mapping):
        return "logits" in output and "out" not in output
    return hasattr(output, "logits")


def main_output(output: Any) -> Any:
    """The model's output, or its `out` or its `logits`."""
    if has_named_logits(output):
        return output["logits"] if isinstance(output, Mapping) else output.logits
    if not isinstance(output, Mapping):
        return output
    if "out" not in output:
        raise ValueError(f"the model returned a dict with the keys {list(output)}; it needs the key 'out' or 'logits'")
    return output["out"]


def main_tensor(output: Any) -> Tensor:
    found = main_output(output)
    if not isinstance(found, Tensor):
        raise TypeError(
            f"the model returned {described(found)}; "
            "wrap it in a module that returns a tensor, or a dict with one under 'out' or 'logits'"
        )
    return found


def resized(logits: Tensor, size: Sequence[int]) -> Tensor:
    if logits.shape[2:] == tuple(size):
        return logits
    return F.interpolate(logits, tuple(size), mode=_INTERPOLATIONS[len(size)])


def at_size_of(logits: Tensor, *others: Any) -> Tensor:
    """Resized to the first of `others` that is a batch of masks or of images. A classifier's logits stay as they are."""
    sides = logits.ndim - 2
    if sides in _INTERPOLATIONS:
        for other in others:
            if isinstance(other, Tensor) and other.ndim > sides:
                return resized(logits, other.shape[-sides:])
    return logits


def with_background(logits: Tensor) -> Tensor:
    """One channel as two, whose softmax is its sigmoid."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
