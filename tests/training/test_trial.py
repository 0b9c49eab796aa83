import numpy as np
import pytest
import torch
from helpers import blobs, save

from maskwright.data.reading import read_catalog
from maskwright.models.families import PRESETS
from maskwright.schema.catalog import DataOptions
from maskwright.training.options import Options
from maskwright.training.probes import MeasuredSpeed


def tried(folder, labels_of):
    for index in range(14):
        image, labels = blobs(index)
        save(folder / "images" / f"{index}.png", image)
        save(folder / "masks" / f"{index}.png", labels_of(index, labels))
    catalog = read_catalog(folder, DataOptions(ignore=("9",)))
    speed = MeasuredSpeed(catalog, torch.device("cpu"), "fp32", Options(), left=lambda: 60, download=lambda _: None)
    return speed.trial(PRESETS["dinov2-small"].replace(scale=4, blocks=4), (4, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("are_true", "least", "most"), [(True, 0.7, 1), (False, 0, 0.5)])
def test_a_trial_scores_on_tiles_that_it_was_not_fitted_to(tmp_path, are_true, least, most):
    def renumbered(index, labels):
        return np.random.default_rng(index).permutation(3).astype(np.uint8)[labels]

    scores = tried(tmp_path, (lambda _, labels: labels) if are_true else renumbered)
    assert scores.keys() == {4, 3}
    assert all(least < score < most for score in scores.values())


def test_a_few_strokes_give_no_verdict(tmp_path):
    assert tried(tmp_path, lambda _, labels: np.where(np.arange(40)[:, None] == 20, labels, 9).astype(np.uint8)) == {}
