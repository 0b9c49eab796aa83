"""Related files stay in one split."""

from collections import Counter

import cv2
import numpy as np
import pytest
import rasterio
from helpers import UTM, named_set, noise, problems, save, save_tiff, stripes

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions


def splits_of(folder, **options):
    return {sample.image.stem: sample.split for sample in read_catalog(folder, DataOptions(**options)).samples}


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("patient{}_slice{:02}", {}),
        ("liver_{}_{}", {}),
        ("video{}_frame_{:04}", {}),
        ("case_{}/{}", {}),
        ("{1}q{0}", {"group": r"q(\d+)"}),
    ],
)
def test_the_files_of_a_parent_stay_together(tmp_path, form, options):
    parents = {form.format(parent, member): parent for parent in range(10) for member in range(6)}
    catalog = read_catalog(named_set(tmp_path, parents), DataOptions(**options))
    held, trained = (
        {parents[sample.name.removeprefix("images/").removesuffix(".png")] for sample in catalog.split(split)}
        for split in ("val", "train")
    )
    assert held
    assert not held & trained
    assert any("10 groups of 6" in text for text in catalog.assumptions)


@pytest.mark.parametrize("form", ["IMG_{:04}", "2024_{}", "cat_{}"])
def test_counted_photos_are_not_related(tmp_path, form):
    catalog = read_catalog(named_set(tmp_path, map(form.format, range(30))), DataOptions())
    assert len({sample.group for sample in catalog.samples}) == 30


def films(folder, *lengths):
    """Each frame looks like the next."""
    rng = np.random.default_rng(0)
    names = [f"video{film}_{frame}" for film, length in enumerate(lengths) for frame in range(length)]
    layers = rng.normal(size=(len(names) + 4 * len(lengths), 8, 8))

    def frame(index):
        index += 4 * int(names[index][5])
        smooth = cv2.resize(layers[index : index + 4].sum(0), (32, 32)) * 20 + rng.normal(0, 12, (32, 32))
        return (128 + smooth).clip(0, 255).astype(np.uint8)

    return named_set(folder, names, frame)


def in_split(splits, wanted):
    return {name.removeprefix("video") for name, split in splits.items() if split == wanted}


def test_slices_are_known_by_their_content_and_their_end_is_held_out_after_a_gap(tmp_path):
    splits = splits_of(films(tmp_path, 30))
    assert in_split(splits, "val") == {"0_26", "0_27", "0_28", "0_29"}
    assert in_split(splits, "gap") == {"0_25"}


def test_each_of_a_few_films_gives_its_end_and_the_score_says_so(tmp_path):
    data = films(tmp_path / "data", 10, 20, 30)
    splits = splits_of(data)
    assert in_split(splits, "val") == {"0_9", "1_17", "1_18", "1_19", *(f"2_{frame}" for frame in range(25, 30))}
    assert in_split(splits, "gap") == {"0_8", "1_16", "2_23", "2_24"}
    assert "9 images" in maskwright.train(data, out=tmp_path / "run", model="tiny", steps=2).scores.leak


def test_one_of_many_films_is_held_out_whole(tmp_path):
    splits = splits_of(films(tmp_path, *[10] * 6))
    assert len({name.partition("_")[0] for name in in_split(splits, "val")}) == 1
    assert Counter(splits.values()) == {"train": 50, "val": 10}


def test_of_a_few_groups_with_no_order_the_smallest_is_held_out_whole(tmp_path):
    sizes = {1: 17, 2: 18, 3: 10, 4: 16}
    splits = splits_of(named_set(tmp_path, [f"patient{one}_{at}" for one, size in sizes.items() for at in range(size)]))
    assert in_split(splits, "val") == {f"patient3_{at}" for at in range(10)}


def test_tiles_that_overlap_held_out_ones_are_not_trained_on(tmp_path):
    for index in range(20):
        place = UTM | {"transform": UTM["transform"] @ rasterio.Affine.translation(24 * index, 0)}
        save_tiff(tmp_path / f"images/{chr(97 + 7 * index % 20)}.tif", noise(index), **place)
        save_tiff(tmp_path / f"masks/{chr(97 + 7 * index % 20)}.tif", stripes(), **place)
    splits = splits_of(tmp_path)
    assert [splits[chr(97 + 7 * index % 20)] for index in range(20)] == ["train"] * 16 + ["gap"] + ["val"] * 3


def test_own_splits_that_leak_are_named_beside_the_score(tmp_path):
    for split, members in (("train", range(3)), ("val", range(3, 5))):
        names = [f"patient{parent}_slice{member}" for parent in range(3) for member in members]
        named_set(tmp_path / "data" / split, names, lambda index, first=members[0]: noise(100 * first + index))
    scores = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=4).scores
    assert "6 images" in scores.leak
    assert scores.leak in str(scores)
    assert scores.leak in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("pattern", ["(", "nothing"])
def test_a_pattern_that_is_wrong_is_refused(tmp_path, pattern):
    with pytest.raises(maskwright.MaskwrightError, match="--group"):
        maskwright.train(named_set(tmp_path / "data", "abc"), out=tmp_path / "run", group=pattern)


def test_an_absent_class_is_explained_alike_in_the_warning_and_the_score(tmp_path):
    for seed, (split, values) in enumerate({"train": (0, 1, 2), "val": (0, 1)}.items()):
        save(tmp_path / "data" / split / "images/a.png", noise(seed))
        save(tmp_path / "data" / split / "masks/a.png", stripes(values))
    (warning,) = problems(maskwright.check(tmp_path / "data"), "class-missing-from-split")
    assert warning.message in str(
        maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=2).scores
    )


def test_isbis_slices_are_held_out_as_one_run(real_data):
    splits = splits_of(real_data / "isbi2012")
    assert sorted(int(name) for name, split in splits.items() if split == "val") == [26, 27, 28, 29]


def test_camvids_films_give_the_usual_fraction(real_data):
    catalog = read_catalog(real_data / "camvid", DataOptions(images=("train",), masks=("trainannot",)))
    assert catalog.splits == {"train": 297, "val": 55, "gap": 15}
    assert {sample.image.name[:6] for sample in catalog.split("val")} == {"0001TP", "0006R0", "0016E5"}
