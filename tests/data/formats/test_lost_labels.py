"""Shapes that would give wrong labels stop the reading."""

import label_forms
import pytest
from helpers import noise, save
from label_forms import Box, Scenes

from maskwright import MaskwrightError, check

SCENES = Scenes([[Box("door", 8, 8, 40 + at, 40)] for at in range(3)], ["door"], 0)


def test_cvat_tracks_beside_images(tmp_path):
    label_forms.cvat(SCENES, tmp_path)
    assert check(tmp_path).ok
    (file,) = tmp_path.rglob("*.xml")
    file.write_text(file.read_text().replace("</annotations>", '<track id="0" label="door"/></annotations>'))
    with pytest.raises(MaskwrightError, match="tracks in this file are not read"):
        check(tmp_path)


def test_outlines_that_overhang_most_images(tmp_path):
    label_forms.via(SCENES, tmp_path)
    first, *others = sorted(tmp_path.rglob("*.png"))
    save(first, noise(0, (24, 24)))
    assert any("outlines reach to" in problem.message for problem in check(tmp_path).problems)
    for seed, image in enumerate(others, 1):
        save(image, noise(seed, (24, 24)))
    with pytest.raises(MaskwrightError, match="outlines reach to"):
        check(tmp_path)
