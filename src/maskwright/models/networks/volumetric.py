"""The detail network in 3-D. It halves and filters an axis only once its voxels are about as short as the others'."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models.strides import Level, multiple_of
from maskwright.schema.volume import Shape3


def _layer_3d(inputs: int, outputs: int, size: Shape3, stride: Shape3 = (1, 1, 1)) -> nn.Sequential:
    depth, height, width = ((side - 1) // 2 for side in size)
    convolution = nn.Conv3d(inputs, outputs, size, stride, (depth, height, width), bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(True))


class _Residual3d(nn.Module):
    def __init__(self, width: int, size: Shape3) -> None:
        super().__init__()
        self.layer = _layer_3d(width, width, size)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer(x)


class Volumetric(nn.Module):
    def __init__(self, bands: int, classes: int, widths: tuple[int, ...], levels: list[Level]) -> None:
        super().__init__()
        self.levels, self.multiple = levels, multiple_of(levels)
        finest, *deeper = levels
        depth, height, width = finest.stride

        self.stem = _layer_3d(bands, widths[0], (depth**2, height**2, width**2), finest.stride)
        self.first = _Residual3d(widths[0], finest.kernel)
        self.down = nn.ModuleList(
            nn.Sequential(_layer_3d(a, b, level.kernel, level.stride), _Residual3d(b, level.kernel))
            for (a, b), level in zip(pairwise(widths), deeper, strict=True)
        )
        self.narrow = nn.ModuleList(nn.Conv3d(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_Residual3d(a, level.kernel) for a, level in zip(widths[:-1], levels, strict=False))
        self.out = nn.Conv3d(widths[0], classes * depth * height * width, 1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, voxels: Tensor) -> Tensor:
        """Logits at the size of `voxels`, which are standardised."""
        sides = voxels.shape[2:]
        missing = [(side + unit - 1) // unit * unit - side for side, unit in zip(sides, self.multiple, strict=True)]
        x = self.first(self.stem(F.pad(voxels, (0, missing[2], 0, missing[1], 0, missing[0]))))

        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for narrow, up, level in reversed(list(zip(self.narrow, self.up, self.levels[1:], strict=True))):
            x = up(skips.pop() + F.interpolate(narrow(x), scale_factor=tuple(map(float, level.stride))))
        return _spread(self.out(x), self.levels[0].stride)[:, :, : sides[0], : sides[1], : sides[2]].float()


def _spread(cells: Tensor, stride: Shape3) -> Tensor:
    """Each cell scores the voxels that it covers."""
    batch, _, slices, rows, columns = cells.shape
    interleaved = cells.unflatten(1, (-1, *stride)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return interleaved.reshape(batch, -1, slices * stride[0], rows * stride[1], columns * stride[2])
