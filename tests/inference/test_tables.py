"""Several calls of `predict` into one folder."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import UTM, blobs, cli, save, save_tiff, stripes, write

import maskwright
from maskwright import MaskwrightError
from maskwright.inference.predictor import Predictor
from maskwright.support import lock

ALL = {"objects": True, "areas": True, "format": ["coco", "cvat", "label-studio"]}
JOINT = ["areas.csv", "counts.csv", "objects.csv", "coco/annotations.json", "cvat/annotations.xml"]
JOINT += ["label-studio/tasks.json"]


@pytest.fixture
def images(tmp_path):
    return [save(tmp_path / "images" / f"{seed}.png", blobs(seed)[0]) for seed in range(3)]


def joint_files(out):
    return {name: (out / name).read_text() for name in JOINT}


def listed(out):
    return sorted({row["image"] for row in csv.DictReader((out / "counts.csv").read_text().splitlines())})


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(ALL, ALL), (ALL, {}), ({}, ALL)], ids=["both", "first", "second"])
def test_two_calls_give_the_tables_of_one(trained, images, tmp_path, first, second):
    maskwright.predict(trained[1], images, out=tmp_path / "once", **ALL)
    maskwright.predict(trained[1], images[:2], out=tmp_path / "twice", **first)
    if first:
        for image in images[:2]:
            image.unlink()
    assert len(maskwright.predict(trained[1], images[2], out=tmp_path / "twice", **second).masks) == 1
    assert joint_files(tmp_path / "twice") == joint_files(tmp_path / "once")
    assert listed(tmp_path / "twice") == ["0.png", "1.png", "2.png"]


def test_an_image_is_measured_again_only_for_another_spacing(trained, images, tmp_path, monkeypatch):
    out, predicted, masks = tmp_path / "out", [], Predictor.masks
    maskwright.predict(trained[1], images, out=out, objects=True, spacing=0.5)
    monkeypatch.setattr(Predictor, "masks", lambda *given: predicted.append(given[1].path) or masks(*given))
    maskwright.predict(trained[1], images, out=out)
    maskwright.predict(trained[1], images, out=out, objects=True, spacing=0.5)
    maskwright.predict(trained[1], images[0], out=out, objects=True, spacing=2)
    rows = csv.DictReader((out / "objects.csv").read_text().splitlines())
    sizes = {(row["image"], float(row["area"]) / int(row["pixels"])) for row in rows}
    assert (predicted, sizes) == ([images[0]], {("0.png", 4), ("1.png", 0.25), ("2.png", 0.25)})


def test_a_deleted_mask_leaves_the_tables_and_an_edited_one_is_named(trained, images, tmp_path, capsys):
    out = tmp_path / "out"
    maskwright.predict(trained[1], images[:2], out=out, objects=True)
    (out / "0.png").unlink()
    save(out / "1.png", stripes((0, 3), (40, 48)))
    said = cli(capsys, "predict", trained[1], images[2], "--out", out, "--objects")[2]
    assert (listed(out), "not as they were edited: 1.png" in said) == (["1.png", "2.png"], True)


def test_edited_files_stay(trained, images, tmp_path):
    out = tmp_path / "out"
    maskwright.predict(trained[1], images[0], out=out, **ALL)
    edited = [write(out / name, "mine") for name in ("label-studio/interface.xml", "areas.csv")]
    maskwright.predict(trained[1], images[1], out=out, format="label-studio")
    with pytest.raises(MaskwrightError, match="was changed"):
        maskwright.predict(trained[1], images[2], out=out, areas=True)
    assert [path.read_text() for path in edited] == ["mine", "mine"]
    assert len(json.loads((out / "label-studio/tasks.json").read_text())) == 2


@pytest.mark.parametrize("change", ["moved", "replaced"])
def test_rows_that_cannot_be_measured_again_are_not_dropped(trained, images, tmp_path, change):
    out = tmp_path / "out"
    maskwright.predict(trained[1], images[:2], out=out, objects=True)
    for hidden in out.glob(".maskwright-table-*"):
        hidden.unlink()
    shutil.move(images[0], tmp_path)
    if change == "replaced":
        save(images[0], blobs(9)[0])
    with pytest.raises(MaskwrightError, match=r"would lose the rows of 0\.png"):
        maskwright.predict(trained[1], images[2], out=out, objects=True)
    assert listed(out) == ["0.png", "1.png"]


def test_a_new_table_names_the_masks_that_it_cannot_cover(trained, images, tmp_path, capsys):
    maskwright.predict(trained[1], images[0], out=tmp_path / "out", threshold=0.9)
    said = cli(capsys, "predict", trained[1], images[1], "--out", tmp_path / "out", "--objects")[2]
    assert "counts.csv lacks 1 mask. Predict their images again: 0.png" in said


def test_a_second_command_into_the_folder_is_refused(trained, images, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE", 0)
    out, masks, refusals = tmp_path / "out", Predictor.masks, []

    def meanwhile(*given):
        monkeypatch.setattr(Predictor, "masks", masks)
        with pytest.raises(MaskwrightError, match="in use by another command") as refusal:
            maskwright.predict(trained[1], images[1], out=out, threshold=0.9)
        refusals.append(refusal)
        return masks(*given)

    monkeypatch.setattr(Predictor, "masks", meanwhile)
    maskwright.predict(trained[1], images[0], out=out)
    assert (len(refusals), [path.name for path in out.glob("*.png")]) == (1, ["0.png"])


def test_an_image_without_data_gets_a_warning_and_no_count(trained, tmp_path, capsys):
    clear = save(tmp_path / "clear.png", np.dstack([blobs(0)[0], np.zeros((40, 48), np.uint8)]))
    code, _, said = cli(capsys, "predict", trained[1], clear, "--out", tmp_path / "out", "--objects")
    assert (code, "no data at all" in said, "clear.png" in said, "0 objects" in said) == (0, True, True, False)
    assert (tmp_path / "out/counts.csv").read_text().splitlines()[1:] == ["clear.png,3,", "clear.png,7,"]


def test_no_row_outlives_the_mask_that_it_describes(trained, images, tmp_path, capsys):
    out, strict = tmp_path / "out", ("--objects", "--min-size", 5000)
    cli(capsys, "predict", trained[1], images[0], "--out", out, *strict)
    for table in out.glob("*.csv"):
        table.unlink()
    maskwright.predict(trained[1], images[0], out=out)
    said = cli(capsys, "predict", trained[1], images[1], "--out", out, *strict)[2]
    assert (listed(out), "lacks 1 mask" in said) == (["1.png"], True)


def test_a_table_that_is_not_asked_for_keeps_its_spacing_and_its_edited_interface(trained, images, tmp_path, capsys):
    out = tmp_path / "out"
    maskwright.predict(trained[1], images[0], out=out, spacing=0.5, overlays=True, **ALL)
    edited = [write(out / name, "mine") for name in ("label-studio/interface.xml", "areas.csv")]
    said = cli(capsys, "predict", trained[1], *images[:2], "--out", out, "--overwrite")[2]
    units = {(row["image"], row["unit"]) for row in csv.DictReader((out / "objects.csv").read_text().splitlines())}
    assert (units, [path.read_text() for path in edited]) == ({("0.png", "given"), ("1.png", "pixel")}, ["mine"] * 2)
    assert all(text in said for text in ("with and without --spacing", "areas.csv was edited"))


def test_a_mask_that_is_moved_away_is_named_and_gets_its_rows_back(trained, images, tmp_path, capsys):
    call = "predict", trained[1], images[1], "--out", tmp_path / "out"
    maskwright.predict(trained[1], images[:2], out=tmp_path / "out", objects=True)
    images[0].unlink()
    (tmp_path / "out/0.png").rename(tmp_path / "0.png")
    assert "no longer has: 0.png" in cli(capsys, *call)[2]
    (tmp_path / "0.png").rename(tmp_path / "out/0.png")
    write(tmp_path / "out/.maskwright-table-areas.json", "{")
    assert (cli(capsys, *call, "--areas")[0], listed(tmp_path / "out")) == (0, ["0.png", "1.png"])


def test_two_images_of_one_name_and_a_linked_subfolder_keep_their_rows(trained, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").symlink_to(tmp_path / "elsewhere")
    for folder, place in (("a", UTM), ("b", {})):
        save_tiff(tmp_path / folder / "sub/k.tif", blobs(0)[0], **place)
        maskwright.predict(trained[1], tmp_path / folder, out=tmp_path / "out", areas=True)
    assert len({line.partition(",")[0] for line in (tmp_path / "out/areas.csv").read_text().splitlines()[1:]}) == 2
