"""The figures that the rules read from a profile."""

import math
from collections.abc import Iterable

import numpy as np

from maskwright.schema.profile import Profile, Size
from maskwright.schema.window import block_side, blocks, tiles

_UNKNOWN_THICKNESS = 32.0
_IMAGES_FOR_A_MEAN = 200


def total_pixels(sizes: Iterable[Size]) -> int:
    return sum(height * width for height, width in sizes)


def typical_side(profile: Profile) -> float:
    """The side of a square as large as the median training image."""
    return float(np.median([math.sqrt(height * width) for height, width in profile.sizes]))


def typical_size(sizes: Iterable[Size]) -> Size:
    """That of the median image."""
    by_area = sorted(sizes, key=math.prod)
    return by_area[len(by_area) // 2]


def foreground_widths(profile: Profile) -> list[float]:
    """How wide the regions of each class are, leaving out the largest class and those that never occur."""
    largest = int(np.argmax(profile.shares))
    return [
        width for index, width in enumerate(profile.thickness) if width and profile.shares[index] and index != largest
    ]


def typical_thickness(profile: Profile) -> float:
    """How wide the thinner classes are: the lower quartile."""
    return float(np.percentile(foreground_widths(profile) or [_UNKNOWN_THICKNESS], 25))


def tile_sizes(sizes: Iterable[Size], tile: int, bands: int) -> list[Size]:
    """The size of each tile that images of these sizes are cut into."""
    found = []
    for height, width in sizes:
        for block in blocks(height, width, block_side(bands)):
            found += [(window.height, window.width) for window in tiles(block.height, block.width, tile)]
    return found


def mean_tile_area(profile: Profile, tile: int) -> float:
    sizes = tile_sizes(profile.sizes[:_IMAGES_FOR_A_MEAN], tile, profile.bands)
    return float(np.mean([height * width for height, width in sizes]))
