"""Fitting post-processing to outputs that are drawn by hand."""

import numpy as np
import torch
from object_files import cells

from maskwright.inference.postprocessing import Prediction
from maskwright.models.targets import LEVELS, InstanceTarget, distance_map
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import PostProcessingConfig
from maskwright.scoring.matching import Numbers
from maskwright.tiler import Blended
from maskwright.training.postprocessing import THRESHOLDS, fit_postprocessing, tally, tile_basins

ITEMS = Class(name="background", value=0, color="#000000"), Class(name="cell", value=1, color="#ff0000")
TARGET = InstanceTarget(Classes(items=ITEMS, table={0: 0, 1: 1}))


def tile(seed, *, ghosts=0.0, specks=0.0, real=0.99):
    """Eight cells. Beside them lie four false ones and four false pixels, with these probabilities."""
    truth = np.pad(cells(seed)[1], [(0, 32), (0, 0)]).astype(np.int32)
    drawn, foreground = truth.copy(), np.where(truth > 0, real, 0.0)
    for place in range(4):
        ghost, speck = np.s_[68:76, 16 * place : 16 * place + 8], np.s_[88, 16 * place]
        drawn[ghost], drawn[speck], foreground[ghost], foreground[speck] = 20 + place, 30 + place, ghosts, specks
    outputs = torch.tensor(np.stack([0.5 + 0 * foreground, foreground, distance_map(drawn) / LEVELS])).logit(1e-4)
    box = tuple(slice(0, side) for side in truth.shape)
    blended = Blended(box, np.zeros((*truth.shape, 3), np.uint8), outputs.float(), tuple(map(torch.ones, truth.shape)))
    return tile_basins([Prediction(blended, TARGET)], Numbers(truth, (truth > 0).astype(np.int16)), THRESHOLDS)


def test_outputs_that_are_right_keep_the_usual_settings():
    tiles = [tile(seed) for seed in range(5)]
    settings = fit_postprocessing(tiles, smallest_object=100)
    assert (settings, tally(tiles, settings)) == (
        PostProcessingConfig(min_size=20, validation_objects=40),
        (40, 40, 40),
    )


def test_unsure_objects_and_sure_specks_are_dropped():
    tiles = [tile(seed, ghosts=0.78, specks=0.99) for seed in range(5)]
    settings = fit_postprocessing(tiles, smallest_object=100)
    assert (tally(tiles, PostProcessingConfig()), tally(tiles, settings)) == ((40, 80, 40), (40, 40, 40))
    assert (settings.threshold, settings.min_confidence) == (None, 0.8)


def test_a_timid_model_gets_a_lower_threshold():
    assert fit_postprocessing([tile(seed, real=0.4) for seed in range(5)], smallest_object=100).threshold == 0.35


def test_f1_is_not_bought_with_objects_that_were_right():
    tiles = [tile(seed, ghosts=0.78) for seed in range(5)] + [tile(5, real=0.77)]
    assert tally(tiles, PostProcessingConfig(min_confidence=0.8)).f1 > tally(tiles, PostProcessingConfig()).f1
    assert tally(tiles, fit_postprocessing(tiles, smallest_object=100)).matched == 48


def test_the_least_size_stays_below_the_smallest_object_in_training():
    tiles = [tile(seed, ghosts=0.99) for seed in range(5)]
    assert [fit_postprocessing(tiles, smallest).min_size for smallest in (64, 100, 130)] == [20, 75, 65]


def test_few_objects_or_none_fit_nothing():
    for tiles in ([], [tile(0, ghosts=0.78)]):
        assert fit_postprocessing(tiles, smallest_object=29) == PostProcessingConfig(min_size=15)
