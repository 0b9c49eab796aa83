"""Generated objects."""

import cv2
import numpy as np
from helpers import save


def cells(seed, size=(64, 64)):
    """An image of red and blue discs in touching pairs, each darker at its rim; their numbers; and their classes."""
    rng = np.random.default_rng(seed)
    numbers, classes, light = np.zeros(size, np.uint8), np.zeros(size, np.uint8), np.zeros(size)
    for place in np.ndindex(size[0] // 32, size[1] // 32):
        middle, angle, index = 32 * np.array(place) + rng.integers(14, 18, 2), rng.uniform(0, np.pi), rng.integers(1, 3)
        for side in (-6, 6):
            row, column = (middle + side * np.array([np.cos(angle), np.sin(angle)])).round().astype(int).tolist()
            inside = cv2.circle(np.zeros(size, np.uint8), (column, row), 7, 1, -1) * (numbers == 0)
            numbers[inside > 0], classes[inside > 0] = numbers.max() + 1, index
            light += inside * (0.6 + cv2.distanceTransform(inside, cv2.DIST_L2, 3) / 15)
    paints = np.array([[0, 0, 0], [200, 60, 60], [60, 60, 200]])
    image = 20 + paints[classes] * light[..., None] + rng.normal(0, 4, (*size, 3))
    return image.clip(0, 255).astype(np.uint8), numbers, classes


def cell_set(folder, seeds, empty=()):
    for seed in (*seeds, *empty):
        image, numbers, _ = cells(seed)
        if seed in empty:
            image, numbers = np.random.default_rng(seed).normal(20, 4, image.shape).astype(np.uint8), 0 * numbers
        save(folder / "images" / f"{seed}.png", image)
        save(folder / "masks" / f"{seed}.png", numbers)
    return folder


def clouds(seed, shape, classes=3):
    """Class indices in ragged regions with holes, and smooth depths that have nothing to do with them."""
    from scipy import ndimage

    rng = np.random.default_rng(seed)
    fields = ndimage.gaussian_filter(rng.normal(size=(classes + 1, *shape)), (0, *[1.2] * len(shape)))
    depths = (128 + 90 * fields[-1] / fields[-1].std()).clip(0, 255).astype(np.uint8) // 8 * 8
    return fields[:-1].argmax(0).astype(np.int16), depths


def same_partition(first, second):
    pairs = np.unique(np.stack([first.ravel(), second.ravel()]), axis=1).shape[1]
    return pairs == len(np.unique(first)) == len(np.unique(second)) and np.array_equal(first == 0, second == 0)
