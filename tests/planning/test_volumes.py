"""What is chosen for a set of volumes: its splits, its intensities, its network and its mirrors."""

from pathlib import Path

import numpy as np
import pytest
from helpers import write
from volume_files import organs, placed, save_series, save_volume, volume_set

import maskwright
from maskwright.data.infer.groups import patients_of
from maskwright.data.reading import read_catalog
from maskwright.planning.augmentation import for_passes
from maskwright.planning.volumes import class_that_keeps_a_side
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import Class, Classes
from maskwright.schema.volume import Scan


def planned(folder, **options):
    return maskwright.train(folder, out=folder.parent / "run", steps=500, dry_run=True, **options).plan


@pytest.mark.parametrize(
    ("spacing", "is_3d"), [((1, 1, 1), True), ((2, 1, 1), True), ((8, 1, 1), False), ((1, 1, 8), False)]
)
def test_near_cubic_voxels_get_a_3d_network_and_thick_ones_slices(tmp_path, spacing, is_3d):
    assert planned(volume_set(tmp_path / "data", 3, spacing=spacing)).model.is_3d == is_3d


def test_patches_are_warped_only_in_a_run_that_sees_them_often(tmp_path):
    data = volume_set(tmp_path / "data", 3)
    plan = planned(data)
    assert plan.augment.warp > 0
    once = for_passes(plan.augment, 1)
    assert (once.warp, once.light < plan.augment.light) == (0, True)


def test_volumes_are_resampled_to_the_usual_spacing(tmp_path):
    for seed, side in enumerate((1.0, 1.2, 3.0)):
        volume_set(tmp_path / "data" / "train", 1, seed, spacing=(side,) * 3)
    volume_set(tmp_path / "data" / "test", 4, 10, spacing=(5, 5, 5))
    assert planned(tmp_path / "data").model.volume.spacing == (1.2, 1.2, 1.2)


def test_a_ct_gets_the_range_under_its_training_labels_and_an_mri_none(tmp_path):
    for seed, split in enumerate(("train", "train", "test")):
        voxels, labels = organs(seed)
        hounsfield = np.where(labels, voxels // 10 + 900 * (split == "test"), -1000).astype(np.int16)
        save_volume(tmp_path / "ct" / split / "images" / f"{seed}.nii", hounsfield)
        save_volume(tmp_path / "ct" / split / "labels" / f"{seed}.nii", labels)
    (ct,) = planned(tmp_path / "ct").model.volume.ct
    assert 0 < ct.low < 60 < ct.mean < 100 < ct.high < 160
    assert planned(volume_set(tmp_path / "mri", 2)).model.volume.ct == (None,)


@pytest.mark.parametrize(
    ("names", "sided", "mirror"), [("a b", False, True), ("a b", True, False), ("lung_left lung_right", False, False)]
)
def test_left_and_right_are_never_mirrored(tmp_path, names, sided, mirror):
    for seed in range(8):
        for name, values in zip(("images", "labels"), organs(seed), strict=True):
            posed = values if sided or seed % 2 else values[..., ::-1]
            save_volume(tmp_path / "data" / name / f"{seed}.nii", posed.copy(), "LPS" if seed < 4 else "RAS")
    write(tmp_path / "data" / "classes.txt", "\n".join(["background", *names.split()]))
    assert planned(tmp_path / "data").augment.mirror == mirror


@pytest.mark.parametrize(
    ("pattern", "patients"),
    [
        ("patient{0:03}/patient{0:03}_frame{1:02}.nii.gz", 6),
        ("sub-{0}/ses-{1}/anat/t1.nii.gz", 6),
        ("images/{0}_{1}.nii", 6),
        ("images/site1_{0}{1}.nii", 12),
        ("images/hippocampus_{0}{1}.nii", 12),
    ],
)
def test_names_tell_which_scans_are_of_one_patient(pattern, patients):
    images = [Path("data", pattern.format(patient, scan)) for patient in range(1, 7) for scan in (1, 2)]
    keys = patients_of(images, [""] * 12, Path("data"))
    assert (len(set(keys)), keys[0] == keys[1]) == (patients, patients == 6)


@pytest.mark.slow
def test_one_patients_scans_stay_in_one_split(tmp_path):
    for seed in range(14):
        voxels, labels = organs(seed)
        save_series(tmp_path / "images" / f"scan{seed}", placed(voxels), patient=f"id{seed % 7}")
        save_volume(tmp_path / "labels" / f"scan{seed}.nii", labels)
    catalog = read_catalog(tmp_path, DataOptions())
    training, validation = ({sample.scan.patient for sample in catalog.split(name)} for name in ("train", "val"))
    assert (len(training), len(validation), training & validation) == (6, 1, set())


def test_the_overlapping_class_that_keeps_a_side_is_named():
    items = tuple(Class(name=name, value=1, color="#ffffff") for name in ("liver", "lesion"))
    classes = Classes(items=items, table={0: 0, 1: 1, 2: 2}, combinations=((), (0,), (0, 1)))
    scan = Scan(shape=(8, 8, 8), spacing=(1, 1, 1), is_placed=True, is_measured=True, across=((1, 0.2, 0.05),))
    assert class_that_keeps_a_side([scan] * 3, classes) == "liver"
