"""Raw pixels as a network takes them."""

import numpy as np
import torch
from torch import Tensor

_MOST_DEVIATIONS = 12.0
"""A normalised pixel is clipped here, so that one hot pixel cannot swamp its neighbours."""


def as_batch(pixels: np.ndarray) -> Tensor:
    """[height, width, bands], or a stack of such, as a channels-last batch."""
    return torch.tensor(pixels).reshape(-1, *pixels.shape[-3:]).permute(0, 3, 1, 2)


def normalised(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """A missing pixel gets the mean."""
    deviations = (pixels.float() - mean) / std
    return deviations.nan_to_num(0.0).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
