"""Enlarging coarse scores so that their edges follow the image: the guided filter of He, Sun and Tang (2010)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.models.networks.resizing import pad_to_multiple

_SHRINK = 4
"""The filter's coefficients are found on a picture that is this much smaller."""
_RADIUS = 4
"""In pixels of that picture."""
_FLAT = 0.01
"""A variance of the normalised pixels below which there is no edge."""
_BANDS = range(3)
"""More are averaged into three, and fewer are repeated."""
_MIN_PROBABILITY = 0.01


def _local_mean(maps: Tensor) -> Tensor:
    side = 2 * _RADIUS + 1
    maps = F.avg_pool2d(maps, (side, 1), 1, (_RADIUS, 0), count_include_pad=False)
    return F.avg_pool2d(maps, (1, side), 1, (0, _RADIUS), count_include_pad=False)


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Of [channels, y, x]."""
    return F.interpolate(maps[None], size, mode="bilinear")[0]


def _inverted(matrix: list[list[Tensor]]) -> list[list[Tensor]]:
    """A symmetric 3 x 3 matrix at each pixel. It goes by cofactors, because ONNX has no inverse."""

    def cofactor(row: int, column: int) -> Tensor:
        first, second = matrix[row - 2], matrix[row - 1]
        return first[column - 2] * second[column - 1] - first[column - 1] * second[column - 2]

    cofactors = [[cofactor(row, column) for column in _BANDS] for row in _BANDS]
    determinant = _dot(matrix[0], cofactors[0])
    return [[entry / determinant for entry in row] for row in cofactors]


def _dot(first: list[Tensor], second: list[Tensor]) -> Tensor:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


class Guide:
    """Normalised pictures, float32 [batch, bands, height, width], whose edges scores are made to follow."""

    def __init__(self, pixels: Tensor) -> None:
        self._size = pixels.shape[2:]
        padded = pad_to_multiple(pixels, _SHRINK)
        groups = padded.split(math.ceil(padded.shape[1] / len(_BANDS)), 1)
        self._bands = [groups[band % len(groups)].mean(1, keepdim=True) for band in _BANDS]
        self._small = [F.avg_pool2d(band, _SHRINK) for band in self._bands]
        self._means = list(map(_local_mean, self._small))
        self._inverse = _inverted([[self._covariance(one, other) for other in _BANDS] for one in _BANDS])

    def _covariance(self, one: int, other: int) -> Tensor:
        products = _local_mean(F.avg_pool2d(self._bands[one] * self._bands[other], _SHRINK))
        return products - self._means[one] * self._means[other] + _FLAT * (one == other)

    def followed_by(self, scores: Tensor) -> Tensor:
        """[batch, classes, y, x] of any size become a linear function of the pixels, which varies from place to place."""
        scores = F.interpolate(scores.contiguous(memory_format=torch.channels_last), self._size, mode="bilinear")
        scores = F.avg_pool2d(pad_to_multiple(scores, _SHRINK), _SHRINK)
        mean = _local_mean(scores)
        covariances = [_local_mean(self._small[band] * scores) - self._means[band] * mean for band in _BANDS]
        slopes = [_dot(row, covariances) for row in self._inverse]

        def enlarged(coefficients: Tensor) -> Tensor:
            return F.interpolate(_local_mean(coefficients), scale_factor=float(_SHRINK), mode="bilinear")

        found = enlarged(mean - _dot(slopes, self._means))
        for slope, band in zip(slopes, self._bands, strict=True):
            found = torch.addcmul(found, enlarged(slope), band)
        return found[:, :, : self._size[0], : self._size[1]]


def along_edges(log_probabilities: Tensor, pixels: Tensor) -> Tensor:
    """At the size of `pixels`."""
    with torch.autocast(pixels.device.type, enabled=False):
        return Guide(pixels).followed_by(log_probabilities.float().exp()).clamp(min=_MIN_PROBABILITY).log()
