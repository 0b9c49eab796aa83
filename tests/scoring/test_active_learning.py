"""Ranking images to label."""

import numpy as np

from maskwright.scoring.active_learning import rank_for_labelling


def test_a_pick_makes_its_twin_less_urgent():
    new, uncertainty = np.array([[5, 0], [5, 0.01], [0, 5], [0, 0.01]]), np.array([[1], [0.9], [0.5], [1]])
    assert [at for at, _ in rank_for_labelling(uncertainty, new, np.zeros((1, 2)), np.ones(1))][:2] == [0, 2]


def test_uncertainty_about_the_class_with_the_fewest_labels_comes_first():
    new, uncertainty = np.array([[5, 0], [0, 5]]), np.eye(2)
    for labels, first in (([9, 1], 1), ([1, 9], 0)):
        assert rank_for_labelling(uncertainty, new, np.zeros((1, 2)), np.array(labels))[0][0] == first
