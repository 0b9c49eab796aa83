"""Near-copies never cross a split unnamed, whatever the files are called."""

import cv2
import nibabel
import numpy as np
import pytest
from helpers import cli, named_set, problems, save, stripes
from scipy import ndimage

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.data.splits.groups import members
from maskwright.data.splits.holdout import deal, for_folds
from maskwright.data.splits.near_copies import NearCopies
from maskwright.schema.catalog import DataOptions


def scene(rng):
    coarse, fine = (ndimage.gaussian_filter(rng.normal(size=(96, 96)), sigma) for sigma in (5, 1.5))
    return (0.5 + 0.12 * (coarse / coarse.std() + fine / fine.std())).clip(0, 1)


def retaken(pixels, rng):
    """Moved, turned, and at another exposure."""
    matrix = cv2.getRotationMatrix2D((48, 48), rng.uniform(-3, 3), rng.uniform(0.98, 1.02))
    matrix[:, 2] += rng.uniform(-6, 6, 2) - 8
    seen = cv2.warpAffine(pixels, matrix, (80, 80), borderMode=cv2.BORDER_REFLECT) ** rng.uniform(0.7, 1.4)
    return (seen * rng.uniform(120, 255) + rng.normal(0, 4, seen.shape)).clip(0, 255).astype(np.uint8)


NAMINGS = {
    "random": lambda rng, family, member: rng.bytes(6).hex(),
    "shuffled counters": lambda rng, family, member: f"IMG_{rng.integers(10**6):06}",
    "by exposure": lambda rng, family, member: f"exp{member}_num_{100 * family + rng.integers(99)}",
}


def families(folder, seed, naming="random", sizes=None):
    rng = np.random.default_rng(seed)
    scenes = [scene(rng) for _ in range(14)]
    sizes = sizes or rng.integers(1, 6, len(scenes))
    truth = {NAMINGS[naming](rng, one, member): one for one, size in enumerate(sizes) for member in range(size)}
    named_set(folder, truth, lambda index: cv2.resize(retaken(scenes[[*truth.values()][index]], rng), (32, 32)))
    return {f"images/{name}.png": family for name, family in truth.items()}


def partition(names, keys):
    return {frozenset(names[index] for index in found) for found in members(list(keys))}


def groups_of(folder, **options):
    samples = maskwright.check(folder, **options).samples
    return partition([one.image for one in samples], [one.group for one in samples])


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("seed", range(3))
def test_families_are_found_and_strangers_stay_apart(tmp_path, seed, naming):
    truth = families(tmp_path, seed, naming)
    assert groups_of(tmp_path) == partition(list(truth), truth.values())


def test_check_gives_each_samples_split_and_group(tmp_path, capsys):
    truth = families(tmp_path, 0)
    samples = cli(capsys, "check", tmp_path)[1]["samples"]
    assert {one["image"] for one in samples} == set(truth)
    held, trained = ({truth[one["image"]] for one in samples if one["split"] == split} for split in ("val", "train"))
    assert (bool(held), held & trained) == (True, set())


def test_a_near_copy_joins_a_group_of_any_size():
    groups = [0] * 5 + [5, 6, 7, 8, 9]
    joined = NearCopies(clear=[(0, 5)], possible=[(0, 5), (0, 6), (7, 8)]).joining(groups)
    assert members(joined) == [[0, 1, 2, 3, 4, 5], [6], [7, 8], [9]]


def test_good_images_of_a_defective_part_are_held_out_with_it(tmp_path):
    truth = families(tmp_path, 0, sizes=[3] * 8)
    names = sorted(truth)
    for name in names[1:]:
        save(tmp_path / name.replace("images", "masks"), stripes((0,)))
    save(tmp_path / names[0].replace("images", "masks"), stripes((0, 1)))
    catalog = read_catalog(tmp_path, DataOptions(anomaly=True))
    for fold in (catalog, *deal(for_folds(catalog, 2), 2)):
        held, trained = ({truth[one.name] for one in fold.split(split)} for split in ("val", "train"))
        assert (truth[names[0]] in held - trained, held & trained) == (True, set())


def test_groups_that_the_user_states_are_kept_and_their_leak_is_named(tmp_path):
    truth = families(tmp_path / "data", 0, sizes=[3] * 8)
    result = maskwright.check(tmp_path / "data", group=".*")
    assert len({one.group for one in result.samples}) == len(truth)
    assert "Near-duplicates" in problems(result, "duplicate-across-splits")[0].message
    trained = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=2, group=".*")
    assert "near-copies" in trained.scores.leak


@pytest.mark.parametrize(
    ("first", "later"), [("{:03}_HC", "{:03}_{}HC"), ("img{}", "img{}_{}"), ("{:c}x", "{:c}x ({})")]
)
def test_the_first_of_a_family_needs_no_counter(tmp_path, first, later):
    truth = {first.format(one): one for one in range(97, 117)}
    truth |= {later.format(one, member): one for one in range(97, 117, 4) for member in (2, 3)}
    names = [f"images/{name}.png" for name in truth]
    assert groups_of(named_set(tmp_path, truth)) == partition(names, truth.values())


def test_files_that_a_file_manager_has_numbered_are_no_family(tmp_path):
    assert len(groups_of(named_set(tmp_path, ["image", *(f"image ({number})" for number in range(1, 10))]))) == 10


def test_serial_sections_are_a_series_and_no_copies(tmp_path):
    stack = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(99, 32, 32)), (7, 1, 1))[40:50]
    sections = (128 + 30 * stack / stack.std()).clip(0, 255).astype(np.uint8)
    result = maskwright.check(named_set(tmp_path, [f"{index:02}" for index in range(10)], sections.__getitem__))
    assert [one.split for one in result.samples] == ["train"] * 7 + ["gap"] + ["val"] * 2
    assert not problems(result, "duplicate")


def volumes(folder, names):
    folder.mkdir(parents=True)
    for seed, name in enumerate(names):
        voxels = np.random.default_rng(seed).integers(0, 2 if folder.name == "labels" else 999, (8, 8, 4), np.int16)
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(folder / f"{name}.nii.gz")
    return folder


def test_a_year_is_no_patient(tmp_path):
    for folder in ("images", "labels"):
        volumes(tmp_path / folder, [f"scan_{year}_{one}" for year in (2012, 2013, 2014) for one in (11, 20)])
    assert len(groups_of(tmp_path)) == 6


def test_labels_alone_are_grouped_by_patient(tmp_path):
    labels = volumes(tmp_path / "labels", [f"patient{one}_frame{frame}" for one in range(3) for frame in (1, 9)])
    assert maskwright.score(labels, labels).groups == 3


def test_scores_that_lack_a_class_of_few_get_no_grade(tmp_path):
    for split, values in {"train": (1, 2), "val": (1,)}.items():
        save(
            tmp_path / split / "images/a.png",
            retaken(scene(np.random.default_rng(len(split))), np.random.default_rng(0))[:32, :32],
        )
        save(tmp_path / split / "masks/a.png", stripes(values))
    maskwright.train(tmp_path, out=tmp_path / "run", model="tiny", steps=2)
    page = (tmp_path / "run/report.html").read_text()
    assert ("no grade" in page, "The masks match" in page) == (True, False)
