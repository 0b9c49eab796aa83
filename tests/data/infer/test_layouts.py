"""Which label belongs to which image."""

import unicodedata

import pytest
from helpers import noise, problems, save, stripes, understood, with_masks, write

import maskwright
from maskwright import MaskwrightError, check
from maskwright.api.flags import data_options
from maskwright.data.reading import read_catalog

NUMBERS = (1, 2, 3, 10, 11, 12)
LAYOUTS = [
    ("images/{n}.jpg", "masks/{n}_mask.png"),
    ("{n}.jpg", "{n}.png"),
    ("a/{n}.png", "b/{n}.png"),
    ("{n}_sat.jpg", "{n}_mask.png"),
    ("img_{n}.png", "gt_{n}.png"),
    ("image{n}.tif", "label{n}.tif"),
    ("p{n}.png", "q{n}.png"),
    ("x{n}.png", "x{n}_vessels.png"),
    ("photos/IMG_{n}.JPG", "Labels/img_{n}.jpg.PNG"),
    ("case{n}/image.png", "case{n}/mask.png"),
    ("case{n}/t1.png", "case{n}/seg.png"),
    ("Tile {n}/images/part.jpg", "Tile {n}/masks/part.png"),
    ("training/images/{n}_training.tif", "training/1st_manual/{n}_manual1.gif"),
    ("images/{n:03}_image.png", "annotations/{n:03}_annotation.png"),
    ("leftImg8bit/train/ulm/ulm_0_{n}_leftImg8bit.png", "gtFine/train/ulm/ulm_0_{n}_gtFine_labelIds.png"),
    ("images/training/ADE_train_{n:08}.jpg", "annotations/training/ADE_train_{n:08}.png"),
    ("image_2/um_{n:06}.png", "gt_image_2/um_road_{n:06}.png"),
    ("01/t{n:03}.tif", "01_GT/SEG/man_seg{n:03}.tif"),
    ("stare/im{n:04}.ppm", "labels-ah/im{n:04}.ah.ppm"),
    ("Task1-2_Training_Input/ISIC_{n}.jpg", "Task1_Training_GroundTruth/ISIC_{n}_segmentation.png"),
    ("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png"),
    ("tiff/train/{n}_15.tiff", "tiff/train_labels/{n}_15.tif"),
    ("images/{n}_h.jpg", "manual1/{n}_h.tif"),
    ("rgb/{n}.png", "semantic_id/{n}.png"),
    ("images/benign ({n}).png", "images/benign ({n})_mask.png"),
    ("images/tile_{n}_3.png", "masks/tile-{n}-3.png"),
    ("images/img_{n}.jpg", "masks/mask_{n:03}.png"),
    ("Original/{n}_A.png", "Ground truth/{n}_A.png"),
]


def lay_out(folder, image, mask, numbers=NUMBERS):
    for n in numbers:
        save(folder / image.format(n=n), noise(n))
        save(folder / mask.format(n=n), stripes((0, n)))
    return folder


def pairs(folder, **options):
    return {
        s.name: s.sources.label.path.relative_to(folder).as_posix()
        for s in read_catalog(folder, data_options(folder, options)).samples
    }


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_pairs_are_found_by_name_and_a_gap_shifts_nothing(tmp_path, image, mask):
    lay_out(tmp_path, image, mask)
    assert pairs(tmp_path) == {image.format(n=n): mask.format(n=n) for n in NUMBERS}
    (tmp_path / image.format(n=2)).unlink()
    (tmp_path / mask.format(n=10)).unlink()
    assert pairs(tmp_path) == {image.format(n=n): mask.format(n=n) for n in (1, 3, 11, 12)}
    result = check(tmp_path)
    assert problems(result, "unpaired")[0].files == (mask.format(n=2),)
    assert problems(result, "unlabelled")[0].files == (image.format(n=10),)


def test_two_leftovers_are_not_a_pair(tmp_path):
    for image, mask in (("a", "a"), ("b_1", "b_1"), ("cat_7", "dog_7"), ("c", "d")):
        save(tmp_path / "images" / f"{image}.png", noise())
        save(tmp_path / "masks" / f"{mask}.png", stripes())
    assert list(pairs(tmp_path)) == ["images/a.png", "images/b_1.png"]


def test_a_repeated_stem_is_listed(tmp_path):
    save(lay_out(tmp_path, *LAYOUTS[0]) / "images" / "1.png", noise())
    assert problems(check(tmp_path), "duplicate")[0].files == ("masks/1_mask.png", "images/1.jpg", "images/1.png")


@pytest.mark.parametrize(
    ("image", "first", "second"),
    [
        ("e{n}.jpg", "e{n}_1stHO.png", "e{n}_2ndHO.png"),
        ("images/{n}_training.tif", "1st_manual/{n}_manual1.gif", "mask/{n}_training_mask.gif"),
        ("images/{n}.jpg", "anna/{n}.png", "masks/{n}.png"),
    ],
)
def test_two_label_sources_stop_with_a_working_flag_for_each(tmp_path, image, first, second):
    lay_out(lay_out(tmp_path, image, first), image, second)
    with pytest.raises(MaskwrightError, match="Several sets of labels") as raised:
        check(tmp_path)
    globs = str(raised.value).split("'")[1::2]
    assert {frozenset(pairs(tmp_path, masks=glob).values()) for glob in globs} == {
        frozenset(form.format(n=n) for n in NUMBERS) for form in (first, second)
    }
    assert all(check(tmp_path, masks=glob).ok for glob in globs)


def test_instance_masks_and_previews_give_way(tmp_path):
    for mask in ("SegmentationClass/{n}.png", "SegmentationObject/{n}.png"):
        lay_out(tmp_path, "JPEGImages/{n}.jpg", mask)
    lay_out(tmp_path, "overlays/{n}.jpg", "SegmentationClass/{n}.png")
    assert pairs(tmp_path) == {f"JPEGImages/{n}.jpg": f"SegmentationClass/{n}.png" for n in NUMBERS}


def test_litter_is_skipped_and_counted(tmp_path):
    with_masks(tmp_path, stripes(), stripes())
    for name in (".DS_Store", "Thumbs.db", "._0.png", "0.tif.aux.xml", ".ipynb_checkpoints/0-checkpoint.png"):
        write(tmp_path / "images" / name, "litter")
    (tmp_path / "images" / "loop").symlink_to(tmp_path)
    result = check(tmp_path)
    assert (result.pairs, result.ok) == (2, True)
    assert "Skipped 5 hidden or system files." in result.assumptions


def test_odd_names_train_and_keep_their_stem(tmp_path):
    data, stem = tmp_path / "données [1]", "größe 图.v1"
    save(data / "images" / f"{stem}.png", noise())
    save(data / "masks" / unicodedata.normalize("NFD", f"{stem}.PNG"), stripes())
    maskwright.train(data, out=tmp_path / "run", masks="masks/*", model="tiny", steps=1, score=False)
    assert maskwright.predict(tmp_path / "run", data / "images", out=tmp_path / "out").masks == (
        tmp_path / "out" / f"{stem}.png",
    )


def test_masks_can_lie_outside_the_data(tmp_path):
    with_masks(tmp_path, stripes(), stripes())
    assert list(understood(tmp_path / "images", masks="../masks")[1]) == ["0", "1"]


def test_equal_names_pair_within_their_split(tmp_path):
    for image, mask in (("train", "trainannot"), ("Valid", "valid_labels"), ("test", "test_masks")):
        lay_out(tmp_path, image + "/{n}.png", mask + "/{n}.png", (1, 2))
    assert pairs(tmp_path)["Valid/2.png"] == "valid_labels/2.png"
    assert check(tmp_path).splits == {"train": 2, "val": 2, "test": 2}


def test_an_image_with_a_second_mask_is_left_out_whole(tmp_path):
    save(lay_out(tmp_path, "x ({n}).png", "x ({n})_mask.png") / "x (2)_mask_1.png", stripes())
    assert problems(check(tmp_path), "duplicate")[0].files == ("x (2).png", "x (2)_mask.png", "x (2)_mask_1.png")
    assert "x (2).png" not in pairs(tmp_path)


def test_colour_labels_do_not_give_way_to_unrelated_masks(tmp_path):
    for mask in ("labels_color/{n}.png", "masks/{n}.png"):
        lay_out(tmp_path, "images/{n}.png", mask)
    with pytest.raises(MaskwrightError, match="Several sets of labels"):
        check(tmp_path)


def test_masks_written_into_the_data_are_no_second_source(tmp_path):
    first = check(with_masks(tmp_path, stripes(), stripes()), write_masks=tmp_path / "understood")
    assert check(tmp_path).replace(left_out=()) == first
