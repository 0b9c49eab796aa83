"""Whether the held-out score of one scene is honest: at chance where only a leak can score, and inside its interval.

python benchmarks/scene_splits.py
"""

import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.io.sides import each_part, kept_by
from maskwright.schema.catalog import DataOptions
from maskwright.scoring.intervals import intervals, overall

CLASSES = 4
NO_LABEL = 255
SIDE = 384
WORLDS = {"Fields of 16 pixels": (16, False), "Fields of 40 pixels": (40, False), "A polygon in each field": (40, True)}


def fields(side: int, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's nearest of some random points, and its distance from that."""
    is_free = np.ones((side, side), np.uint8)
    is_free[tuple(rng.integers(side, size=(2, (side // width) ** 2)))] = 0
    distances, numbers = cv2.distanceTransformWithLabels(is_free, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    return numbers, distances


def random_scene(width: int, rng: np.random.Generator, *, sparse: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pixels, labels and fields. Each field has a colour and a class, which have nothing to do with each other."""
    numbers, distances = fields(SIDE, width, rng)
    pixels = rng.integers(30, 226, (numbers.max() + 1, 3))[numbers] + rng.integers(-8, 9, (SIDE, SIDE, 3))
    labels = rng.integers(CLASSES, size=numbers.max() + 1)[numbers]
    if sparse:
        labels[distances > width / 6] = NO_LABEL
    return pixels.astype(np.uint8), labels.astype(np.uint8), numbers


def write_scene(folder: Path, pixels: np.ndarray, labels: np.ndarray) -> Path:
    for name, values in (("images", pixels), ("masks", labels)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(folder / name / "scene.png", compress_level=0)
    return folder


def predicted(labels: np.ndarray, numbers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A model that errs field by field: it takes a fifth of them for some other class, and specks of the rest."""
    shift = (rng.random(numbers.max() + 1) < 0.2) * rng.integers(1, CLASSES, numbers.max() + 1)
    return (labels + shift[numbers] + (rng.random(labels.shape) < 0.05)) % CLASSES


def counts(labels: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """[3, classes]: right, true and predicted pixels."""
    labels, guesses = labels[labels != NO_LABEL], guesses[labels != NO_LABEL]
    return np.array([np.bincount(part, minlength=CLASSES) for part in (labels[labels == guesses], labels, guesses)])


def coverage(width: int, trials: int, *, sparse: bool) -> tuple[float, float]:
    """The share of scenes whose interval holds the mIoU over all scenes, and the median width of the intervals."""
    rng = np.random.default_rng(0)
    total, found = np.zeros((3, CLASSES)), []
    for _ in range(trials):
        pixels, labels, numbers = random_scene(width, rng, sparse=sparse)
        guesses = predicted(labels, numbers, rng)
        total += counts(labels, guesses)
        with tempfile.TemporaryDirectory() as folder:
            (scene,) = read_catalog(write_scene(Path(folder), pixels, labels), DataOptions()).split("val")
        parts = [kept_by(part.side, scene.window) for part in each_part(scene)]
        groups = np.array([counts(labels[part], guesses[part]) for part in parts], float)
        found.append(intervals(groups, lambda sums: overall(sums)[:, :1])[0])
    low, high = np.array(found).T
    truth = overall(total)[0]
    return float(np.mean((low <= truth) & (truth <= high))), float(np.median(high - low))


def accuracies(width: int, seed: int, steps: int, *, sparse: bool) -> tuple[float, float]:
    """On the held-out parts, and on all labels after the refit."""
    pixels, labels, _ = random_scene(width, np.random.default_rng(seed), sparse=sparse)
    with tempfile.TemporaryDirectory() as folder:
        data = write_scene(Path(folder, "data"), pixels, labels)
        run = maskwright.train(data, out=Path(folder, "run"), model="tiny", steps=steps)
        return run.scores.accuracy, maskwright.evaluate(Path(folder, "run"), data).accuracy


if __name__ == "__main__":
    for name, (width, sparse) in WORLDS.items():
        held_out, trained = np.mean([accuracies(width, seed, 200, sparse=sparse) for seed in range(3)], 0)
        share, median = coverage(width, 200, sparse=sparse)
        print(f"| {name} | {held_out:.1%} | {trained:.1%} | {share:.1%} | {100 * median:.0f} |", flush=True)
