import pytest

from maskwright.planning.augmentation import named_pairs


@pytest.mark.parametrize(
    "names",
    [
        ("left lung", "right lung"),
        ("l_eye", "r_eye"),
        ("LeftArm", "RightArm"),
        ("kidney_L", "kidney_R"),
        ("Left-shoe", "Right-shoe"),
        ("right", "left"),
        ("leftleg", "rightleg"),
        ("LUNG (LEFT)", "right lung"),
        ("ParotidL", "ParotidR"),
        ("LLung", "RLung"),
        ("Lt. femur", "Rt. femur"),
        ("rib_left_4", "rib_right_4"),
        ("lhand", "rhand"),
        ("LV", "RV"),
        ("poumon gauche", "poumon droit"),
        ("左肺", "右肺"),
        ("left eye, left corner", "right eye, right corner"),
    ],
)
def test_names_that_differ_only_in_their_side_are_a_pair(names):
    assert list(named_pairs(["background", names[0], "heart", names[1]])) == [(1, 3)]


@pytest.mark.parametrize(
    "names",
    [
        ("left ventricle", "myocardium"),
        ("left ventricle", "ventricle"),
        ("left ventricle", "left atrium"),
        ("left lung", "right kidney"),
        ("upright", "left"),
        ("cleft", "bright"),
        ("light", "right"),
        ("lamp", "ramp"),
        ("LOAD", "ROAD"),
        ("L1", "L2"),
        ("left lung", "Lung_L"),
    ],
)
def test_other_names_are_no_pair(names):
    assert not list(named_pairs(names))
