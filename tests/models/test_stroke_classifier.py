"""The classifier for strokes, and training from them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SMALL_BATCHES, blobs, save
from sklearn.linear_model import Ridge

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.models.families import DEFAULT
from maskwright.models.networks.guided_filter import Guide
from maskwright.models.stroke_classifier import fit_ridge
from maskwright.planning.model_choice import choose_model
from maskwright.planning.profile import profile_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import IGNORE
from maskwright.schema.request import Request
from maskwright.scoring.active_learning import best_spot, uncertainty_by_class
from maskwright.training.pseudo_labels import near_own_labels
from maskwright.training.store import Region
from maskwright.training.token_pool import label_points
from maskwright.training.views import View


def test_ridge_is_scikit_learns():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(3, 2, (60, 8)), np.eye(3)[rng.integers(3, size=60)]
    shares = rng.dirichlet(np.ones(60))
    fit = fit_ridge(*map(torch.tensor, (features, targets, shares, np.arange(60) % 3)), penalty=0.5)
    variance = np.cov(features.T, aweights=shares, ddof=0).diagonal().mean()
    expected = Ridge(0.5 * variance).fit(features, targets, shares).predict(features)
    np.testing.assert_allclose(fit.scores(torch.tensor(features)), expected, atol=1e-6)
    assert ((fit.held_out.numpy() - targets) ** 2).T @ shares @ np.ones(3) > (
        (expected - targets) ** 2
    ).T @ shares @ np.ones(3)


def test_a_coarse_edge_moves_to_the_images_own():
    rows, columns = np.mgrid[:112, :112]
    inside = torch.tensor(np.hypot(rows - 50, columns - 60) < 33).float()
    coarse = torch.nn.functional.avg_pool2d(inside[None], 14).round()
    plain = torch.nn.functional.interpolate(coarse[None], (112, 112), mode="bilinear")[0]
    guided = Guide(2 * inside[None, None]).followed_by(coarse[None])[0]
    assert (guided.round() != inside).sum() < (plain.round() != inside).sum() / 3


def test_the_spot_is_where_the_least_painted_class_is_in_doubt():
    logits = torch.zeros(3, 12, 12)
    logits[0] = 8
    logits[1, 1:4, 1:4] = logits[2, 7:10, 7:10] = 8
    doubts, allowed = uncertainty_by_class(logits.softmax(0)), torch.ones(12, 12, dtype=torch.bool)
    assert best_spot(doubts, allowed, torch.tensor([9, 1, 5])).down == 2.5 / 12
    assert best_spot(doubts, allowed, torch.tensor([9, 5, 1])).down == 8.5 / 12
    assert best_spot(doubts, doubts.amax(0) < 0.1, torch.tensor([9, 5, 1])).worth == 0


def test_a_brush_is_not_taken_for_a_thin_structure(tmp_path):
    for seed in range(3):
        strokes = np.full((360, 480), 255, np.uint8)
        strokes[20:23], strokes[200:203], strokes[300:303] = 0, 1, 2
        save(tmp_path / f"images/{seed}.png", blobs(seed, strokes.shape)[0])
        save(tmp_path / f"masks/{seed}.png", strokes)
    profile = profile_of(read_catalog(tmp_path, DataOptions(ignore=("255",))))
    assert choose_model(profile, Request()).spec.encoder == "dinov2-small"


@pytest.mark.slow
def test_strokes_one_pixel_wide_get_the_encoder_and_whole_regions(tmp_path):
    for seed in range(4):
        pixels, labels = blobs(seed, (64, 72))
        strokes = np.full(labels.shape, 255, np.uint8)
        strokes[3::11] = labels[3::11]
        save(tmp_path / f"data/images/{'abcd'[seed]}.png", pixels)
        save(tmp_path / f"data/masks/{'abcd'[seed]}.png", strokes)
    result = maskwright.train(
        tmp_path / "data", out=tmp_path / "run", steps=80, ignore=255, set=SMALL_BATCHES | {"model.blocks": 3}
    )
    assert (result.plan.model.encoder, result.plan.fill, result.scores.held_out) == ("dinov2-small", True, True)
    assert sum(item.pixels for item in result.scores.classes) == 6 * 72
    pixels, labels = blobs(9, (64, 72))
    assert (maskwright.load(result).predict(pixels) == labels).mean() > 0.97


@pytest.mark.parametrize("side", [97, 98, 100])
def test_the_guide_keeps_scores_in_their_place_whatever_the_size(side):
    ramp = torch.arange(side).float().expand(1, 1, side, side)
    kept = Guide(torch.zeros(1, 3, side, side)).followed_by(ramp)
    assert kept[0, 0, 50, 55] == pytest.approx(55, abs=0.05)


def test_a_head_sees_a_hairline_wherever_it_lies_and_nothing_far_from_it(config):
    config = config.replace(model=DEFAULT.replace(scale=0.5))
    for row in range(20, 34):
        own = np.full((56, 56), IGNORE, np.int16)
        own[row] = 1
        store = SimpleNamespace(read=lambda region, own=own: (None, own if region.labels is None else region.labels))
        view = View(Region(None, None, None, labels=np.ones_like(own)))
        labels = near_own_labels(view, store, config).region.labels
        assert (label_points(labels, (2, 2)) == 1).any()
        assert np.flatnonzero((labels == 1).any(1)).tolist() == list(range(row - 3, row + 4))
