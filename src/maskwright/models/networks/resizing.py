"""Padding, resizing, pooling and sampling of maps, in forms that every device and ONNX have."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DEEPEST_STRIDE = 32


def pad_to_multiple(pixels: Tensor, multiple: int, least: int = 0) -> Tensor:
    """Repeat the last row and column until all sides are multiples of `multiple`, and at least `least`."""

    def missing(side: int) -> int:
        cells = (side + multiple - 1) // multiple
        if least:
            cells = max(cells, least // multiple)
        return cells * multiple - side

    last_axis_first = [end for side in reversed(pixels.shape[2:]) for end in (0, missing(side))]
    if all(isinstance(end, int) and not end for end in last_axis_first):  # While exporting, sides are symbols.
        return pixels
    return F.pad(pixels, last_axis_first, mode="replicate")


def stretch_to_multiple(pixels: Tensor) -> Tensor:
    """Resize to the nearest multiples. Unlike padding, this leaves features that cover just the picture."""
    size = [_DEEPEST_STRIDE * max(1, round(side / _DEEPEST_STRIDE)) for side in pixels.shape[2:]]
    return F.interpolate(pixels, size, mode="bilinear")


def rescale(pixels: Tensor, scale: float, sides: Sequence[int]) -> Tensor:
    """To these sides, which are about `scale` times the old. No pixel falls between the points that are averaged."""
    points = math.ceil(0.5 / scale)
    resized = F.interpolate(pixels, [points * side for side in sides], mode="bilinear")
    return F.avg_pool2d(resized, points) if points > 1 else resized


def _resizing(old: int, new: int, device: torch.device, *, cubic: bool) -> Tensor:
    """[new, old]: the weights of torch's antialiased resizing along one side."""
    centres, source = torch.arange(new, device=device) + 0.5, torch.arange(old, device=device) + 0.5
    ratio = (source[-1] + 0.5) / (centres[-1] + 0.5)
    x = (source - ratio * centres[:, None]).abs() / ratio.clamp(min=1)
    if cubic:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2))
    else:
        weights = (1 - x).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def _pooling(old: int, new: int, device: torch.device) -> Tensor:
    """[new, old]: the weights of adaptive average pooling along one side."""
    source, target = torch.arange(old, device=device), torch.arange(new, device=device)[:, None]
    inside = (((source + 1) * new > target * old) & (source * new < (target + 1) * old)).float()
    return inside / inside.sum(1, keepdim=True)


def _applied(weights: Callable[[int, int, torch.device], Tensor], maps: Tensor, height: int, width: int) -> Tensor:
    rows, columns = weights(maps.shape[2], height, maps.device), weights(maps.shape[3], width, maps.device)
    return rows.to(maps.dtype) @ maps @ columns.to(maps.dtype).T


def resize(maps: Tensor, height: int, width: int, *, cubic: bool = False) -> Tensor:
    """As `interpolate` with `antialias`."""
    return _applied(lambda *sides: _resizing(*sides, cubic=cubic), maps, height, width)


def features_at(maps: Tensor, places: Tensor, size: Sequence[int]) -> Tensor:
    """float16 [points, width] from [1, width, y, x], at the centres of pixels (row, column) in a picture of `size`."""
    grid = ((places + 0.5) / torch.tensor(size, device=places.device) * 2 - 1).flip(1)
    # Points are kept within the outer cells' centres, since MPS cannot pad with the border.
    reach = 1 - 1 / torch.tensor(maps.shape[2:], device=places.device).flip(0)
    return F.grid_sample(maps.float(), grid.clamp(-reach, reach)[None, None], align_corners=False)[0, :, 0].T.half()


class _Pool(nn.Module):
    """Adaptive average pooling."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, maps: Tensor) -> Tensor:
        return _applied(_pooling, maps, self.height, self.width)


def pool_by_products(model: nn.Module) -> None:
    """Replace each adaptive pooling to several pixels. ONNX and MPS have it only for sides that divide evenly."""
    for name, part in list(model.named_modules()):
        if isinstance(part, nn.AdaptiveAvgPool2d):
            size = part.output_size
            height, width = size if isinstance(size, tuple | list) else (size, size)
            if height and width and (height, width) != (1, 1):
                model.set_submodule(name, _Pool(height, width))
