"""Enlarging coarse scores so that their edges follow the image: the guided filter of He, Sun and Tang (2010)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SHRINK = 4
"""The filter's coefficients are found on a picture that is this much smaller."""
_RADIUS = 4
"""In pixels of that picture."""
_FLAT = 0.01
"""A variance of the normalised pixels below which there is no edge."""


def _local_mean(maps: Tensor) -> Tensor:
    rows, columns = (_box(side) for side in maps.shape[-2:])
    return rows @ maps @ columns.T


def _box(side: int) -> Tensor:
    places = torch.arange(side)
    is_near = ((places[:, None] - places).abs() <= _RADIUS).float()
    return is_near / is_near.sum(1, keepdim=True)


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps[None], size, mode="bilinear")[0]


class Guide:
    """A picture, [bands, height, width], whose edges scores are made to follow."""

    def __init__(self, pixels: Tensor) -> None:
        self._pixels = pixels
        self._small = F.avg_pool2d(pixels, _SHRINK, ceil_mode=True)
        self._mean = _local_mean(self._small)
        products = F.avg_pool2d(pixels[:, None] * pixels, _SHRINK, ceil_mode=True)
        covariance = (_local_mean(products) - self._mean[:, None] * self._mean).permute(2, 3, 0, 1)
        self._inverse = torch.linalg.inv(covariance + _FLAT * torch.eye(len(pixels))).permute(2, 3, 0, 1)

    def followed_by(self, scores: Tensor) -> Tensor:
        """[classes, y, x] of any size become a linear function of the pixels, which varies from place to place."""
        scores = resized(scores, self._small.shape[1:])
        mean = _local_mean(scores)
        covariance = _local_mean(self._small[:, None] * scores) - self._mean[:, None] * mean
        slopes = (self._inverse[:, :, None] * covariance).sum(1)
        offsets = mean - (slopes * self._mean[:, None]).sum(0)

        size = self._pixels.shape[1:]
        found = resized(_local_mean(offsets), size)
        for slope, band in zip(_local_mean(slopes), self._pixels, strict=True):
            found.addcmul_(resized(slope, size), band)
        return found
