"""A small U-Net, in 2-D and in 3-D. Alone it is the model `tiny`; after a head it sharpens the head's answer."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models.families.tiny import Level, multiple_of
from maskwright.models.networks.resizing import pad_to_multiple
from maskwright.schema.volume import Shape3

STRIDE = 2
"""The finest level works on 2 x 2 pixels, which a CPU does several times as fast as on single ones."""


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )


class _Residual(nn.Module):
    def __init__(self, width: int, size_3d: Shape3 | None = None) -> None:
        super().__init__()
        self.layer = _layer_3d(width, width, size_3d) if size_3d else _layer(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer(x)


class Detail(nn.Module):
    def __init__(
        self, bands: int, outputs: int, widths: tuple[int, ...], *, context: int = 0, multi_label: bool = False
    ) -> None:
        """`context` is the number of classes that a head has scored already. They are the first outputs."""
        super().__init__()
        self._multi_label = multi_label
        self.multiple = STRIDE * 2 ** (len(widths) - 1)
        self.stem = _layer(bands, widths[0], 2 * STRIDE, STRIDE)
        self.context = nn.Conv2d(context, widths[0], 1) if context else None
        self.first = _Residual(widths[0])
        self.down = nn.ModuleList(nn.Sequential(_layer(a, b, stride=2), _Residual(b)) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_Residual(width) for width in widths[:-1])
        self.out = nn.Conv2d(widths[0], outputs * STRIDE**2, 1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)  # The correction starts at nothing.

    def levels(self, stem: Tensor) -> list[Tensor]:
        """The way down, finest first."""
        found = [self.first(stem)]
        for down in self.down:
            found.append(down(found[-1]))
        return found

    def forward(self, pixels: Tensor, context: Tensor | None = None) -> Tensor:
        """Logits at the size of the normalised `pixels`. `context` is log-probabilities or multi-label logits, at any size."""
        height, width = pixels.shape[2:]
        x = self.stem(pad_to_multiple(pixels, self.multiple))
        if self.context is not None and context is not None:
            half = F.interpolate(context, ((height + 1) // STRIDE, (width + 1) // STRIDE), mode="bilinear")
            half = F.pad(half, (0, x.shape[3] - half.shape[3], 0, x.shape[2] - half.shape[2]), mode="replicate")
            x = x + self.context(2 * (half.sigmoid() if self._multi_label else half.exp()) + 0.2 * half)
        *skips, x = self.levels(x)
        for narrow, up in zip(reversed(self.narrow), reversed(self.up), strict=True):
            x = up(skips.pop() + F.interpolate(narrow(x), scale_factor=2.0))
        logits = _spread(self.out(x), (STRIDE, STRIDE), (height, width))
        if context is None:
            return logits
        further_outputs = logits.shape[1] - context.shape[1]
        if further_outputs:
            context = F.pad(context, (0, 0, 0, 0, 0, further_outputs))
        return logits + F.interpolate(context, (height, width), mode="bilinear")


def _layer_3d(inputs: int, outputs: int, size: Shape3, stride: Shape3 = (1, 1, 1)) -> nn.Sequential:
    depth, height, width = ((side - 1) // 2 for side in size)
    convolution = nn.Conv3d(inputs, outputs, size, stride, (depth, height, width), bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(True))


class Volumetric(nn.Module):
    def __init__(self, bands: int, classes: int, widths: tuple[int, ...], levels: list[Level]) -> None:
        super().__init__()
        self.levels, self.multiple = levels, multiple_of(levels)
        finest, *deeper = levels
        depth, height, width = finest.stride

        self.stem = _layer_3d(bands, widths[0], (depth**2, height**2, width**2), finest.stride)
        self.first = _Residual(widths[0], finest.kernel)
        self.down = nn.ModuleList(
            nn.Sequential(_layer_3d(a, b, level.kernel, level.stride), _Residual(b, level.kernel))
            for (a, b), level in zip(pairwise(widths), deeper, strict=True)
        )
        self.narrow = nn.ModuleList(nn.Conv3d(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_Residual(a, level.kernel) for a, level in zip(widths[:-1], levels, strict=False))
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
        return _spread(self.out(x), self.levels[0].stride, sides)


def _spread(cells: Tensor, stride: Sequence[int], sides: Sequence[int]) -> Tensor:
    """Each cell scores the pixels that it covers. The result is float32, with the channels first, and cut to `sides`."""
    axes = len(stride)
    order = [place for axis in range(2, 2 + axes) for place in (axis + axes, axis)]
    interleaved = cells.unflatten(1, (-1, *stride)).permute(0, 1, *order)
    whole = [side * unit for side, unit in zip(cells.shape[2:], stride, strict=True)]
    return interleaved.reshape(*interleaved.shape[:2], *whole)[:, :, *map(slice, sides)].float()
