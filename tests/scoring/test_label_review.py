"""Ranking images to label."""

import numpy as np

from maskwright.scoring.label_review import rank_for_labelling


def test_a_pick_makes_its_twin_less_urgent():
    new = np.array([[5, 0], [5, 0.01], [0, 5], [0, 0.01]])
    assert [at for at, _ in rank_for_labelling(np.array([[1], [0.9], [0.5], [1]]), new, np.zeros((1, 2)))][:2] == [0, 2]
