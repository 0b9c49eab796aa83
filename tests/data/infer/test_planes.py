"""Planes for each class, or the channels of colours."""

import numpy as np
import pytest
from helpers import save, stripes

from maskwright.data.infer.mask_forms import find_planes
from maskwright.schema.spec import Planes


@pytest.mark.parametrize("blank_at", [0, 1, 2])
@pytest.mark.parametrize(("level", "form"), [(1, Planes(3, complete=False)), (255, None)])
def test_a_blank_mask_does_not_decide_between_planes_and_colours(tmp_path, blank_at, level, form):
    planes = np.eye(3, dtype=np.uint8)[stripes()] * level
    masks = [save(tmp_path / f"{place}.npy", planes * (place != blank_at)) for place in range(3)]
    assert find_planes(masks) == form
