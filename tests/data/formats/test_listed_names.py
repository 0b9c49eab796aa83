"""Which image a listed name means."""

import pytest
from helpers import noise, problems, save, write
from shape_writers import SCENE, SIZE, coco, write_images

from maskwright import MaskwrightError, check


def listing(folder, names, images):
    for seed, image in enumerate(images):
        save(folder / image, noise(seed, SIZE))
    rows = [f'"{name}",{place + 1} 5' for place, name in enumerate(names)]
    return write(folder / "labels.csv", "\n".join(["image,rle_by_rows", *rows])).parent


@pytest.mark.parametrize(
    ("listed", "image"),
    [
        ("images/0a1b2c30-p0.png", "p0.png"),
        ("/data/upload/4/0a1b2c30-my_cat_2.png", "7/my cat (2).png"),
        ("0a1b2c30__p0.png", "p0.png"),
        ("p0.png", "0a1b2c30-p0.png"),
        ("/data/local-files/?d=cats%2Fmy%20cat.png", "my cat.png"),
        ("s3://bucket/my%20cat.png?key=a/b.c", "my cat.png"),
        ("C:\\cats\\100%25.png", "100%25.png"),
        ("1.2.276.5", "1.2.276.5.png"),
    ],
)
def test_a_name_finds_its_image_whatever_an_upload_made_of_it(tmp_path, listed, image):
    assert check(listing(tmp_path, [listed], [image])).pairs == 1


@pytest.mark.parametrize(
    ("listed", "image"),
    [("0a1b2c30-p0.png", "77aa01bc-p0.png"), ("20240131-p0.png", "p0.png"), ("1.2.276.5", "1.2.276.png")],
)
def test_a_name_does_not_find_a_look_alike(tmp_path, listed, image):
    with pytest.raises(MaskwrightError, match="none is here"):
        check(listing(tmp_path, [listed], [image]))


def test_two_uploads_of_one_name_are_not_laid_on_one_image(tmp_path):
    with pytest.raises(MaskwrightError, match="all match this image"):
        check(listing(tmp_path, ["0a1b2c30-p0.png", "77aa01bc-p0.png"], ["p0.png"]))


@pytest.mark.parametrize(("stems", "severity"), [("abc", "error"), ("abcde", "warning")])
def test_a_few_lost_images_are_an_error_and_a_part_of_a_set_is_not(tmp_path, stems, severity):
    coco(write_images(tmp_path), dict.fromkeys(stems, SCENE["a"]))
    assert problems(check(tmp_path), "unpaired")[0].severity == severity
