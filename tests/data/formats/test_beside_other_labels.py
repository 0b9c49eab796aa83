"""Files of shapes that share a folder with other labels, or whose names an upload has changed."""

import pytest
from helpers import problems, save
from shape_writers import SCENE, WRITERS, mask_of, pixels, write_images

from maskwright import check

SECOND = ["shapefile", "zipped_shapefile", "geopackage", "label_studio", "via", "via_csv", "imagej", "run_lengths"]
OTHER_SCENE = {stem: [("roof", (0, 0, 4, 5))] for stem in SCENE}


def masks(folder, scene):
    for stem, boxes in scene.items():
        save(folder / "masks" / f"{stem}.png", mask_of(boxes, ["roof"]))


@pytest.mark.parametrize("first", [masks, WRITERS["coco"]])
@pytest.mark.parametrize("second", SECOND)
def test_an_export_gives_way_to_what_it_was_converted_to(tmp_path, first, second):
    WRITERS[second](write_images(tmp_path))
    alone = pixels(tmp_path)
    first(tmp_path, OTHER_SCENE)
    assert list(pixels(tmp_path).values()) == [40]
    (warning,) = problems(check(tmp_path), "unused-labels")
    assert pixels(tmp_path, masks=warning.message.split("'")[1]) == alone


def test_a_stray_picture_called_a_mask_does_not_displace_an_export(tmp_path):
    WRITERS["via"](write_images(tmp_path))
    save(tmp_path / "example_mask.png", mask_of(OTHER_SCENE["a"], ["roof"], (9, 9)))
    assert list(pixels(tmp_path, skip_bad=True)) == ["bush", "pond"]


def test_label_files_with_upload_prefixes_find_their_images(tmp_path):
    WRITERS["yolo"](write_images(tmp_path))
    expected = pixels(tmp_path)
    for prefix, path in zip(("5e2cfa6e", "77aa01bc"), sorted(tmp_path.glob("labels/*")), strict=True):
        path.rename(path.with_name(f"{prefix}-{path.name}"))
    assert pixels(tmp_path) == expected
