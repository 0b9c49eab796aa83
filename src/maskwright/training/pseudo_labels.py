"""Pseudo-labels: for the pixels that sparse labels leave out, and for unlabelled images."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.io.images import missing_in
from maskwright.models.backends import computing_in
from maskwright.models.encoders import encoder_of
from maskwright.models.networks.guided_filter import resized
from maskwright.models.networks.heads import POINTS
from maskwright.models.segmenter import Segmenter
from maskwright.models.stroke_classifier import Classifier, Points, Tile
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Precision
from maskwright.training.batch import Batch, Batches
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.store import PixelStore, Region
from maskwright.training.token_pool import dropout_factors
from maskwright.training.views import View

_MIN_CONFIDENCE = 0.9
_STRONG_DROPOUT = 0.5
_MAX_TILES = 64
"""That the classifier learns from. Views come with the most varied first."""
_PRIOR_WEIGHT = 0.5
"""A small class gets as many strokes as a large one, and would swell if its area did not count."""
_REACH = 1 / POINTS
"""In tokens. It is as far as the points at which a head reads labels lie apart, so no stroke falls between them."""


def with_pseudo_labels(
    views: Sequence[View], store: PixelStore, features: FeatureStore, config: ModelConfig, *, by_area: bool
) -> list[View]:
    """With a label for every pixel that has data. All orientations of a tile get those of its first.

    They come from the classifier for strokes, which learns from these views and no others.
    `by_area`, a class that covers more of the tiles is favoured.
    """
    first_of: dict[Region, View] = {}
    for view in views:
        first_of.setdefault(view.region, view)

    def seen(view: View) -> tuple[Tile, np.ndarray, np.ndarray]:
        pixels, labels = view.read(store)
        return Tile(pixels, features.tokens(pixels), config), pixels, labels

    taught = list(first_of.values())[:_MAX_TILES]
    points = [tile.points(labels) for tile, _, labels in map(seen, taught) if (labels != IGNORE).any()]
    if not points:
        return list(views)
    classifier = Classifier(Points.joined(points))
    prior = torch.zeros(())
    if by_area:
        areas = torch.stack([_areas(classifier, tile) for tile, _, _ in map(seen, taught)]).sum(0)
        prior = _PRIOR_WEIGHT * areas.log1p()[:, None, None]

    regions = {}
    for region, view in first_of.items():
        tile, pixels, labels = seen(view)
        pseudo_labels = classifier.indices(resized(classifier.logits(tile) + prior, labels.shape)).numpy()
        missing = missing_in(pixels)
        is_kept = labels != IGNORE if missing is None else (labels != IGNORE) | missing
        regions[region] = replace(region, labels=view.undo(np.where(is_kept, labels, pseudo_labels)).copy())
    return [replace(view, region=regions[view.region]) for view in views]


def _areas(classifier: Classifier, tile: Tile) -> Tensor:
    """In tokens, for each class that was painted."""
    return classifier.coarse_logits(tile.tokens).argmax(0).flatten().bincount(minlength=len(classifier.classes))


def near_own_labels(view: View, store: PixelStore, config: ModelConfig) -> View:
    """A view with its pseudo-labels only around the sample's own labels. A head that learns all of them scores less."""
    _, own = store.read(replace(view.region, labels=None))
    distances = cv2.distanceTransform((own == IGNORE).view(np.uint8), cv2.DIST_C, 3)
    is_near = distances <= _REACH * encoder_of(config.model).stride / config.model.scale
    _, labels = store.read(view.region)
    return replace(view, region=replace(view.region, labels=np.where(is_near, labels, IGNORE)))


def with_self_training(
    labelled: Iterable[Batch],
    unlabelled: Iterable[Batch],
    model: Segmenter,
    precision: Precision,
    seed: tuple[int, ...],
    steps: range,
) -> Batches:
    """Each labelled batch, joined by unlabelled windows, as in FixMatch.

    The head labels those where it is confident, with its weights as they are at that step. It must then give the same
    answer with half of the features dropped.
    """
    target = model.target
    for step, known, unknown in zip(steps, labelled, unlabelled, strict=True):
        assert unknown.tokens is not None
        with torch.no_grad(), computing_in(precision, model.device):
            logits = model.token_head.decode(unknown.tokens, unknown.pixels)
            confidence, classes = target.pseudo_labels(logits.float())
        is_taken = (confidence >= _MIN_CONFIDENCE) & (unknown.labels != IGNORE)
        rng = np.random.default_rng([*seed, step, kit.rank()])
        windows = len(unknown)
        tokens = unknown.tokens * dropout_factors(_STRONG_DROPOUT, rng, unknown.tokens, windows, np.arange(windows))
        yield known.joined(replace(unknown, tokens=tokens, labels=torch.where(is_taken, classes.short(), IGNORE)))
