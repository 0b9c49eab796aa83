"""The same scene comes back from every format."""

import numpy as np
import pytest
from helpers import understood
from shape_writers import SCENE, WRITERS, class_names, mask_of, write_images


@pytest.mark.parametrize("form", WRITERS)
def test_a_scene_of_boxes_comes_back(tmp_path, form):
    WRITERS[form](write_images(tmp_path))
    result, masks = understood(tmp_path)
    assert [item.name for item in result.classes] == ["background", "bush", "pond"]
    for stem, boxes in SCENE.items():
        np.testing.assert_array_equal(masks[f"images/{stem}"], mask_of(boxes, class_names(SCENE)))
