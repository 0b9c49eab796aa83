import numpy as np
import pytest
from helpers import UTM, noise, save, save_tiff, with_masks, write

import maskwright
from maskwright import MaskwrightError
from maskwright.data.reading import read_catalog
from maskwright.models.families import PRESETS
from maskwright.planning.augmentation import choose_augment, uprightness
from maskwright.planning.profile import profile_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.model_config import ModelConfig

TOO_FEW = "too few images to tell"


def chosen(folder, **options):
    return choose_augment(profile_of(read_catalog(folder, DataOptions(**options))), PRESETS["tiny"])


def two_patches(left=1, right=2, right_height=8):
    mask = np.zeros((32, 32), np.uint8)
    mask[12:20, 4:10] = left
    mask[16 - right_height // 2 : 16 + right_height // 2, 22:28] = right
    return mask


def horizon(height=16):
    return (np.arange(32)[:, None].repeat(32, 1) >= height).astype(np.uint8)


def with_names(folder, *names):
    write(folder / "classes.txt", "\n".join(["background", *names]))
    return folder


def test_named_sides_are_neither_mirrored_nor_turned(tmp_path):
    augment, reason = chosen(with_names(with_masks(tmp_path, *[two_patches()] * 3), "kidney_L", "kidney_R"))
    assert (augment.mirror, augment.turn) == (False, False)
    assert "'kidney_L' and 'kidney_R'" in reason


def test_numbered_sides_are_found_by_their_places(tmp_path):
    augment, reason = chosen(with_masks(tmp_path, *[two_patches(3, 7)] * 19, two_patches(7, 3)))
    assert (augment.mirror, augment.turn) == (False, False)
    assert "'3' and '7'" in reason


def test_sides_are_found_in_the_few_images_that_have_both(tmp_path):
    assert not chosen(with_masks(tmp_path, *[two_patches(), *[two_patches(0, 0)] * 7] * 12))[0].mirror


@pytest.mark.parametrize(
    "masks",
    [
        pytest.param([two_patches()] * 6, id="few images"),
        pytest.param([two_patches(), two_patches(), two_patches(2, 1)] * 8, id="either order"),
        pytest.param([two_patches(right_height=28)] * 16, id="unlike sizes"),
        pytest.param([two_patches(1, 0), two_patches(0, 2)] * 10, id="never together"),
        pytest.param([horizon().T.copy()] * 16, id="beside the background"),
    ],
)
def test_other_numbered_classes_are_mirrored(tmp_path, masks):
    assert chosen(with_masks(tmp_path, *masks))[0].mirror


@pytest.mark.parametrize(("names", "mirror"), [(("cup", "plate"), True), (("tooth 11", "tooth 21"), False)])
def test_places_count_only_where_names_differ_in_numbers_alone(tmp_path, names, mirror):
    assert chosen(with_names(with_masks(tmp_path, *[two_patches()] * 16), *names))[0].mirror == mirror


def test_sides_that_are_stored_one_above_the_other_are_not_turned(tmp_path):
    mask = np.zeros((32, 32), np.uint8)
    mask[10:13, 14:17], mask[19:22, 14:17] = 1, 2
    augment, reason = chosen(with_masks(tmp_path, *[mask] * 16))
    assert (augment.mirror, augment.turn) == (True, False)
    assert "'1' and '2'" in reason


def test_tta_and_a_student_keep_the_sides_apart(tmp_path):
    data = with_names(with_masks(tmp_path / "data", *[two_patches()] * 3), "l_eye", "r_eye")
    maskwright.train(data, out=tmp_path / "teacher", model="tiny", steps=2, score=False)
    maskwright.distill(tmp_path / "teacher", out=tmp_path / "student", steps=2, score=False)
    for run in (tmp_path / "teacher", tmp_path / "student"):
        config = ModelConfig.in_folder(run / "model")
        assert (config.mirror, config.turn) == (False, False)
        with pytest.raises(MaskwrightError, match="Leave out --tta"):
            maskwright.load(run, tta=True)


def test_a_setting_wins_and_the_reason_allows_for_it(tmp_path):
    data = with_names(with_masks(tmp_path / "data", *[two_patches()] * 3), "l_eye", "r_eye")
    settings = {"augment.mirror": True}
    plan = maskwright.train(data, out=tmp_path / "run", model="tiny", steps=2, set=settings, dry_run=True).plan
    assert (plan.augment.mirror, plan.augment.turn) == (True, False)
    assert "unless you set otherwise" in plan.reasons["augment"]
    assert "as asked" in plan.reasons["augment.mirror"]


@pytest.mark.parametrize("mask", [horizon(), horizon().T.copy()], ids=["upright", "sideways"])
@pytest.mark.parametrize(
    ("image", "options", "turn"),
    [
        pytest.param(noise, {}, False, id="photo"),
        pytest.param(noise, UTM, True, id="map"),
        pytest.param(lambda seed: noise(seed, bands=1), {}, True, id="grey"),
        pytest.param(lambda seed: noise(seed, bands=1).repeat(3, 2), {}, True, id="grey stored as colour"),
        pytest.param(lambda seed: noise(seed, bands=6), {}, True, id="multi-band"),
    ],
)
def test_with_few_images_their_kind_decides_on_turns(tmp_path, mask, image, options, turn):
    for index in range(5):
        save_tiff(tmp_path / "images" / f"{index}.tif", image(index), **options)
        save(tmp_path / "masks" / f"{index}.png", mask)
    augment, reason = chosen(tmp_path)
    assert (augment.mirror, augment.turn) == (True, turn)
    assert TOO_FEW in reason


def test_copies_of_an_image_are_no_evidence(tmp_path):
    for index in range(16):
        save(tmp_path / "images" / f"{index}.png", noise(index % 4))
        save(tmp_path / "masks" / f"{index}.png", horizon())
    assert TOO_FEW in chosen(tmp_path)[1]


def test_chance_seldom_passes_for_an_up():
    rng = np.random.default_rng(0)
    sets = [[horizon()[:: rng.choice([-1, 1])] for _ in range(12)] for _ in range(200)]
    assert sum((uprightness(labels, 2) or 0) > 0.02 for labels in sets) <= 4
    assert uprightness([horizon()] * 9 + [horizon()[::-1]] * 2, 2) is None
    assert uprightness([horizon()] * 12, 2) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "options", "turn"),
    [
        ("camvid", {"ignore": ("11",)}, False),
        ("dubai-aerial", {"ignore": ("#9b9b9b", "#000000")}, True),
        ("chase-db1", {"masks": ("*_1stHO.png",)}, True),
    ],
)
def test_streets_stay_upright_and_views_from_above_are_turned(real_data, folder, options, turn):
    augment, reason = chosen(real_data / folder, **options)
    assert (augment.mirror, augment.turn) == (True, turn)
    assert TOO_FEW not in reason
