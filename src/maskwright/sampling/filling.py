"""Sparse labels, filled in by the classifier for strokes. It learns from the views that are trained on, and no others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maskwright.models.networks.guided import resized
from maskwright.rasters.images import missing_in
from maskwright.sampling.features import FeatureStore
from maskwright.sampling.pixels import PixelStore, Region
from maskwright.sampling.views import View
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.strokes.classifier import Classifier
from maskwright.strokes.tiles import Points, Tile

_MOST_TILES = 64
"""That the classifier learns from. Views come with the most varied first."""


def filled(views: Sequence[View], store: PixelStore, features: FeatureStore, card: Card) -> list[View]:
    """With a label for every pixel that has data. All poses of a tile get those of its first."""
    first_of: dict[Region, View] = {}
    for view in views:
        first_of.setdefault(view.region, view)

    def seen(view: View) -> tuple[Tile, np.ndarray, np.ndarray]:
        pixels, labels = view.read(store)
        return Tile(pixels, features.tokens(pixels), card), pixels, labels

    taught = list(first_of.values())[:_MOST_TILES]
    points = [tile.points(labels) for tile, _, labels in map(seen, taught) if (labels != IGNORE).any()]
    if not points:
        return list(views)
    classifier = Classifier(Points.joined(points))
    regions = {}
    for region, view in first_of.items():
        tile, pixels, labels = seen(view)
        guessed = classifier.indices(resized(classifier.logits(tile), labels.shape)).numpy()
        missing = missing_in(pixels)
        is_kept = labels != IGNORE if missing is None else (labels != IGNORE) | missing
        regions[region] = replace(region, labels=view.undo(np.where(is_kept, labels, guessed)))
    return [replace(view, region=regions[view.region]) for view in views]
