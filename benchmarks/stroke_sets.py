"""Simulated strokes on the benchmark's sets, and a forest in ilastik's manner to compare with."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from sets import SETS, nuclei

from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions

NAMES = ("camvid", "dubai", "chase", "dsb2018")
PAINTED, SCORED = 5, 8
STROKES_OF_A_CLASS = 2
WIDTH, LENGTH = 3, 60
_SCORED_PIXELS = np.s_[::3, ::3]
"""The forest would take too long on all."""
_TURNS = np.array([0, 0.4, -0.4, 0.8, -0.8, 1.3, -1.3])


class Pair(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray
    """Class indices, and -1 for no label."""


class Pool:
    """The images of a set. With `for_tuning`, those that are scored are training images too."""

    def __init__(self, name: str, data: Path, work: Path) -> None:
        chosen = nuclei(data) if name == "dsb2018" else SETS[name]
        chosen.link(data, work)
        self.catalog = read_catalog(work / "data" / chosen.folder, DataOptions(ignore=chosen.ignore))
        self.classes = len(self.catalog.classes)

    def pairs(self, seed: int, painted: int = PAINTED, *, for_tuning: bool = False) -> tuple[list[Pair], list[Pair]]:
        """Those to paint, and those to score."""
        rng = np.random.default_rng(seed)
        training, test = (rng.permutation(self.catalog.split(name)) for name in ("train", "test"))
        scored = training[painted:] if for_tuning else test
        return list(map(self._read, training[:painted])), list(map(self._read, scored[:SCORED]))

    def _read(self, sample) -> Pair:
        with SampleReader.of(sample, self.catalog.classes, self.catalog.bands) as reader:
            return Pair(*reader.read())


def stroke_from(start: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Where a brush goes that starts at this (row, column), wanders a little, and stays in the class."""
    inside = np.pad(labels == labels[tuple(start)], 4)
    path, heading = [start.astype(float)], rng.uniform(0, 2 * np.pi)
    for _ in range(LENGTH):
        headings = heading + rng.normal(0, 0.1) + _TURNS
        steps = np.stack([np.sin(headings), np.cos(headings)], 1)
        is_free = inside[
            tuple((path[-1] + 4 + WIDTH * steps).round().astype(int).clip(0, np.subtract(inside.shape, 1)).T)
        ]
        if not is_free.any():
            break
        heading = headings[is_free.argmax()]
        path.append(path[-1] + steps[is_free.argmax()])
    canvas = np.zeros(labels.shape, np.uint8)
    cv2.polylines(canvas, [np.array([*path, path[-1]]).round().astype(np.int32)[:, ::-1].copy()], False, 1)
    return (cv2.dilate(canvas, np.ones((WIDTH, WIDTH))) > 0) & inside[4:-4, 4:-4]


def strokes_on(labels: np.ndarray, rng: np.random.Generator, number: int = STROKES_OF_A_CLASS) -> np.ndarray:
    painted = np.full(labels.shape, -1, np.int16)
    for index in np.unique(labels[labels >= 0]):
        for start in rng.choice(np.argwhere(labels == index), number):
            painted[stroke_from(start, labels, rng)] = index
    return painted


def miou(scored: list[Pair], predictions: list[np.ndarray], classes: int) -> float:
    truth = np.concatenate([pair.labels[_SCORED_PIXELS].ravel() for pair in scored]).astype(int)
    predicted = np.concatenate([mask[_SCORED_PIXELS].ravel() for mask in predictions])[truth >= 0]
    counts = np.bincount(truth[truth >= 0] * classes + predicted, minlength=classes**2).reshape(classes, -1)
    unions = counts.sum(0) + counts.sum(1) - counts.diagonal()
    return float(100 * np.mean(counts.diagonal()[unions > 0] / unions[unions > 0]))


def forest(painted: list[Pair], scored: list[Pair]) -> list[np.ndarray]:
    """100 trees on scikit-image's multiscale filters."""
    from skimage.feature import multiscale_basic_features
    from sklearn.ensemble import RandomForestClassifier

    def features(pair: Pair) -> np.ndarray:
        return multiscale_basic_features(pair.pixels, channel_axis=2)

    rows = np.concatenate([features(pair)[pair.labels >= 0] for pair in painted])
    classes = np.concatenate([pair.labels[pair.labels >= 0] for pair in painted])
    trees = RandomForestClassifier(100, n_jobs=-1, random_state=0).fit(rows, classes)
    masks = [np.zeros(pair.labels.shape, int) for pair in scored]
    for mask, pair in zip(masks, scored, strict=True):
        grid = features(pair)[_SCORED_PIXELS]
        mask[_SCORED_PIXELS] = trees.predict(grid.reshape(-1, grid.shape[2])).reshape(grid.shape[:2])
    return masks
