"""`score` places a predicted volume by its header, whatever form its labels have."""

import numpy as np
import pytest
import SimpleITK
from volume_files import organs, placed, save_volume

import maskwright

LABELS = organs()[1]
CROP = np.s_[1:18, 1:15, 1:11]
"""In SimpleITK's order. It cuts off only background."""


def save_segments(path, label, orientation="LPS"):
    label = SimpleITK.DICOMOrient(label, orientation)
    for number, name in enumerate(("liver", "spleen")):
        for key, text in {"ID": name, "Name": name, "LabelValue": number + 1, "Layer": 0}.items():
            label.SetMetaData(f"Segment{number}_{key}", str(text))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(label, str(path))
    return path


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PIL"])
def test_cropped_segments_match_their_full_size_copy(tmp_path, orientation):
    whole = save_segments(tmp_path / "whole" / "a.seg.nrrd", placed(LABELS))
    cropped = save_segments(tmp_path / "cropped" / "a.seg.nrrd", placed(LABELS)[CROP], orientation)
    assert maskwright.score(cropped, whole).miou == 1
    assert maskwright.score(whole, cropped).miou == 1


def test_cropped_numbered_objects_match_their_full_size_copy(tmp_path):
    whole = save_volume(tmp_path / "whole" / "a.nii.gz", placed(LABELS))
    cropped = save_volume(tmp_path / "cropped" / "a.nii.gz", placed(LABELS)[CROP], "RAI")
    scores = maskwright.score(cropped, whole, objects=True)
    assert scores.miou == scores.objects.f1 == 1
