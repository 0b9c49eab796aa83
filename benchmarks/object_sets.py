"""Generated parts with flaws."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

SIDE = 192
Pair = tuple[np.ndarray, np.ndarray]
"""An RGB image and its numbered mask."""


def part(seed: int) -> Pair:
    """Brushed metal. Odd seeds have a dent. Even ones are good, and only they have harmless stains."""
    rng = np.random.default_rng(seed)
    grain = cv2.blur(rng.normal(0, 60, (SIDE, SIDE)), (15, 1)) + rng.uniform(130, 170)
    spot = np.zeros((SIDE, SIDE), np.uint8)
    centre, axes = rng.integers(20, SIDE - 20, 2).tolist(), rng.integers(5, 16, 2).tolist()
    cv2.ellipse(spot, centre, axes, rng.uniform(0, 180), 0, 360, 1, -1)
    is_bad = seed % 2
    shade = cv2.GaussianBlur(spot.astype(np.float32), (0, 0), 1 if is_bad else 3.5) * rng.uniform(25, 60)
    return np.dstack([(grain - shade).clip(0, 255).astype(np.uint8)] * 3), spot * is_bad


def write_pairs(folder: Path, make: Callable[[int], Pair], seeds: range) -> Path:
    for seed in seeds:
        image, numbers = make(seed)
        for name, pixels in {"images": image, "masks": numbers.astype(np.uint8)}.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / name / f"{seed}.png")
    return folder
