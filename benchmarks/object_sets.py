"""Generated objects that are long, hollow, or flaws on parts."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

SIDE = 192
Pair = tuple[np.ndarray, np.ndarray]
"""An RGB image and its numbered mask."""
Draw = Callable[[np.ndarray, np.random.Generator], None]


def worm(canvas: np.ndarray, rng: np.random.Generator) -> None:
    angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.15, rng.integers(12, 28)))
    points = rng.uniform(0, SIDE, 2) + np.cumsum(4 * np.column_stack([np.cos(angles), np.sin(angles)]), 0)
    cv2.polylines(canvas, [points.astype(np.int32)], False, 1, int(rng.integers(5, 9)))


def ring(canvas: np.ndarray, rng: np.random.Generator) -> None:
    cv2.circle(canvas, rng.integers(SIDE, size=2).tolist(), int(rng.integers(9, 22)), 1, int(rng.integers(4, 8)))


def crowd(draw: Draw, seed: int) -> Pair:
    """Shapes that touch and hardly overlap, each darker towards its edge."""
    rng = np.random.default_rng(seed)
    numbers, light = np.zeros((SIDE, SIDE), np.int32), np.full((SIDE, SIDE), 30, np.float32)
    for _ in range(80):
        canvas = np.zeros((SIDE, SIDE), np.uint8)
        draw(canvas, rng)
        free = (canvas > 0) & (numbers == 0)
        if free.sum() > max(100, 0.96 * canvas.sum()) and cv2.connectedComponents(free.view(np.uint8))[0] == 2:
            numbers[free] = numbers.max() + 1
            depth = cv2.distanceTransform(free.view(np.uint8), cv2.DIST_L2, 3)[free].clip(max=3)
            light[free] = rng.uniform(90, 160) * (0.7 + depth / 10)
    grey = (cv2.GaussianBlur(light, (0, 0), 1) + rng.normal(0, 10, light.shape)).clip(0, 255).astype(np.uint8)
    return np.dstack([grey] * 3), numbers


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
