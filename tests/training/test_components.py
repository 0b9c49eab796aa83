"""Keeping only the largest component of a class."""

import numpy as np
import pytest
from helpers import save

from maskwright.data.reading import read_catalog
from maskwright.inference.model import Model
from maskwright.inference.postprocessing import PostProcessing
from maskwright.inference.predictor import Predictor
from maskwright.schema.catalog import DataOptions
from maskwright.schema.model_config import PostProcessingConfig
from maskwright.training.components import classes_of_one_component


def case(seed, *, stray=False, cut=False):
    """Class 1 is one piece and class 2 two. The first band holds what a model will say, which may have further pieces."""
    labels = np.zeros((30, 30), np.uint8)
    labels[2:10, 2:14], labels[20:25, 2:8], labels[20:23, 20:23] = 1, 2, 2
    said = labels.copy()
    said[14:16, 24:28], said[27:, 12:16] = stray, 2 * stray
    said[2:10, 10] *= not cut
    return np.dstack([said, *np.random.default_rng(seed).integers(256, size=(2, 30, 30), dtype=np.uint8)]), labels


def predictor_of(config, **changes):
    return Predictor(
        config.replace(training=None, **changes), lambda pixels: np.moveaxis(np.eye(3, dtype="f")[pixels[..., 0]], 2, 0)
    )


@pytest.mark.parametrize(
    ("faults", "expected"),
    [({"stray": True}, (1,)), ({}, ()), ({"stray": True, "cut": True}, ())],
    ids=["strays", "none", "cut"],
)
def test_it_is_chosen_for_a_class_of_one_piece_where_validation_gains(config, tmp_path, faults, expected):
    for seed in range(12):
        for kind, array in zip(("images", "masks"), case(seed, **faults), strict=True):
            save(tmp_path / ("train" if seed > 2 else "val") / kind / f"{seed}.png", array)
    assert classes_of_one_component(predictor_of(config), read_catalog(tmp_path, DataOptions()), 1e6) == expected


def test_it_drops_the_other_pieces_of_that_class_alone_unless_a_least_size_is_given(config):
    predictor = predictor_of(config, postprocessing=PostProcessingConfig(largest_only=(1,)))
    image, labels = case(0, stray=True)
    np.testing.assert_array_equal(
        Model(predictor, None).predict(image, indices=True), np.where(image[..., 0] == 2, 2, labels)
    )
    predictor.postprocessing = PostProcessing(min_size=0)
    np.testing.assert_array_equal(Model(predictor, None).predict(image, indices=True), image[..., 0])


def test_each_of_the_classes_that_overlap_is_judged_by_itself(config, tmp_path):
    """The class `both` is in several pieces, and holds the one piece of `one`."""
    for seed in range(12):
        (image, labels), split = case(seed, stray=True), tmp_path / ("train" if seed > 2 else "val")
        save(split / "images" / f"{seed}.png", image)
        for name, mask in {"both": labels > 0, "one": labels == 1}.items():
            save(split / "masks" / name / f"{seed}.png", mask * np.uint8(255))
    catalog = read_catalog(tmp_path, DataOptions(overlapping=True))
    predictor = Predictor(
        config.replace(training=None, postprocessing=None, classes=catalog.classes),
        lambda pixels: np.stack([pixels[..., 0] > 0, pixels[..., 0] == 1]) - np.float32(0.5),
    )
    assert classes_of_one_component(predictor, catalog, 1e6) == (1,)
