"""What `check` says of files that it does not use, and of labels that are unlikely to be meant."""

import json
import shutil

import numpy as np
import pytest
from helpers import blob_set, blobs, cli, noise, problems, save, save_tiff, stripes, with_masks, write
from label_forms import Scenes, yolo

import maskwright
from maskwright import MaskwrightError, check


def reasons(result):
    return {name: group.reason for group in result.left_out for name in group.files}


def test_every_file_is_used_or_left_out_for_a_reason(tmp_path):
    write(with_masks(tmp_path, stripes(), stripes(), stripes()) / "classes.txt", "a\nb\nc")
    write(tmp_path / "train.txt", "0\n1")
    write(tmp_path / "val.txt", "2")
    save(tmp_path / "images" / "new.png", noise(5))
    save(tmp_path / "overlays" / "0.png", noise(6))
    save(tmp_path / "masks" / "0_instances.png", stripes())
    save(tmp_path / "masks" / "lost.png", stripes())
    for name in ("README.md", "images/Thumbs.db", "gt/0.mat"):
        write(tmp_path / name, "MATLAB 5.0 MAT-file")
    result = check(tmp_path)
    assert {name: reason.split()[0] for name, reason in reasons(result).items()} == {
        "images/new.png": "image",
        "overlays/0.png": "preview",
        "masks/0_instances.png": "instance,",
        "masks/lost.png": "file",
        "README.md": "other",
        "images/Thumbs.db": "hidden",
        "gt/0.mat": "label",
    }
    assert problems(result, "unsupported")[0].files == ("gt/0.mat",)


@pytest.mark.parametrize(("number", "line"), [(1, "1 image without a label ["), (2, "2 images without a label [")])
def test_a_reason_agrees_with_its_count(tmp_path, number, line):
    with_masks(tmp_path, stripes(), stripes(), stripes())
    for index in range(number):
        save(tmp_path / "images" / f"new{index}.png", noise(5 + index))
    assert f"Not used: {line}" in str(check(tmp_path))


def test_the_steps_of_a_soft_edge_are_questioned_and_the_advice_makes_one_object(tmp_path):
    mask = np.zeros((96, 96), np.uint8)
    for step, level in enumerate((51, 102, 153, 204, 255)):
        mask[10 + 2 * step : 70 - 2 * step, 10 + 2 * step : 70 - 2 * step] = level
    with_masks(tmp_path / "data", mask, mask)
    [warning] = problems(check(tmp_path / "data"), "soft-edges")
    write(tmp_path / "moves.txt", "\n".join(warning.message.split("`")[1::2]))
    result = check(tmp_path / "data", classes=tmp_path / "moves.txt")
    assert [(item.value, item.pixels) for item in result.classes][1:] == [(255, 2 * 52 * 52)]
    assert not problems(check(with_masks(tmp_path / "wide", *[stripes((0, 85, 170, 255))] * 2)), "soft-edges")


def test_labels_in_a_format_that_is_not_read_are_named_when_there_are_no_others(tmp_path):
    save(tmp_path / "images" / "0.png", noise())
    write(tmp_path / "gt" / "0.mat", "MATLAB 5.0 MAT-file")
    with pytest.raises(MaskwrightError, match=r"MATLAB.*gt/0.mat") as raised:
        check(tmp_path)
    assert "--masks" not in str(raised.value)


def test_masks_that_were_taken_for_images_are_named(tmp_path):
    yolo(Scenes.random(0, ["cat"]), tmp_path)
    save(tmp_path / "drawn" / "q.png", stripes())
    assert problems(check(tmp_path), "unused-labels")[0].files == ("drawn/q.png",)


def test_no_message_advises_a_flag_that_was_given(tmp_path, capsys):
    save(tmp_path / "images" / "a.png", noise())
    save(tmp_path / "masks" / "b.png", stripes())
    save(tmp_path / "masks" / "c.png", stripes())
    said = cli(capsys, "check", tmp_path, "--images", "images", "--masks", "masks")[2]
    assert "No label matches" in said
    assert "--masks" not in said
    assert "--images" not in said
    save(tmp_path / "masks" / "a.png", stripes((0,)))
    *findings, next_command = cli(capsys, "check", tmp_path, "--skip-bad")[2].splitlines()
    assert not any("--skip-bad" in line for line in findings)
    assert "--skip-bad" in next_command


def test_hundreds_of_classes_do_not_fill_the_screen(tmp_path, capsys):
    mask = np.tile(np.arange(970, dtype=np.uint16).reshape(10, 97).repeat(3, 0).repeat(3, 1), (2, 1))
    _, result, said = cli(capsys, "check", with_masks(tmp_path, mask))
    assert len(result["classes"]) == 970
    assert len(said.splitlines()) < 60


def test_strokes_beside_a_class_of_nearly_everything_are_pointed_out(tmp_path):
    strokes = np.zeros((64, 64), np.uint8)
    strokes[10:12, 5:30], strokes[40:42, 20:50] = 1, 2
    with_masks(tmp_path, *[strokes] * 5)
    assert "pass --ignore 0" in problems(check(tmp_path), "sparse-labels")[0].message
    assert not problems(check(tmp_path, ignore=0), "sparse-labels")


def test_a_few_sample_polygons_on_a_scene_are_pointed_out(tmp_path):
    yolo(Scenes.random(0, ["field", "wood"], images=1), tmp_path)
    assert "pass --ignore background" in problems(check(tmp_path), "sparse-labels")[0].message


def test_one_thin_class_and_ordinary_objects_are_not(tmp_path):
    cracks = np.zeros((64, 64), np.uint8)
    cracks[10] = 1
    assert not problems(check(with_masks(tmp_path / "cracks", *[cracks] * 5)), "sparse-labels")
    assert not check(blob_set(tmp_path / "blobs", 6)).problems


def test_one_grey_that_a_file_rounds_otherwise_is_named(tmp_path):
    result = check(with_masks(tmp_path, *[stripes((0, 127))] * 9, stripes((0, 128))))
    assert problems(result, "near-values")[0].files == ("masks/9.png",)
    assert problems(result, "class-in-one-file")[0].files == ("masks/9.png",)


def test_names_that_could_count_from_0_or_from_1_are_a_question(tmp_path):
    write(with_masks(tmp_path, stripes((1, 2, 3))) / "classes.txt", "water\nforest\nurban\nsnow")
    with pytest.raises(MaskwrightError, match=r"from 0, which makes 1 'forest', or from 1, which makes it 'water'"):
        check(tmp_path)
    for text in ("1 water\n2 forest\n3 urban\n4 snow", "unlabelled\nwater\nforest\nurban", "water\nforest\nurban"):
        write(tmp_path / "classes.txt", text)
        assert [item.name for item in check(tmp_path).classes if item.pixels] == ["water", "forest", "urban"]


def test_names_beside_a_nodata_of_0_are_the_same_question(tmp_path):
    save(tmp_path / "images" / "a.png", noise())
    save_tiff(tmp_path / "masks" / "a.tif", stripes((0, 1, 2)), nodata=0)
    write(tmp_path / "classes.txt", "water\nforest\nurban\nsnow")
    with pytest.raises(MaskwrightError, match="count from 0"):
        check(tmp_path)


def test_two_names_fit_0_and_255_beside_a_nodata_of_0(tmp_path):
    save(tmp_path / "images" / "a.png", noise())
    save_tiff(tmp_path / "masks" / "a.tif", stripes((0, 255)), nodata=0)
    write(tmp_path / "classes.txt", "land\nwater")
    assert {item.value: item.name for item in check(tmp_path).classes} == {0: "land", 255: "water"}


def test_two_coco_categories_with_one_id_are_refused(tmp_path):
    save(tmp_path / "a.png", noise())
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[2, 2, 20, 2, 20, 20]]}],
    }
    write(tmp_path / "labels.json", json.dumps(content))
    with pytest.raises(MaskwrightError, match="'cat' and 'dog' have the same id"):
        check(tmp_path)


def test_a_broken_data_yaml_is_named(tmp_path):
    yolo(Scenes.random(0, ["cat", "dog"]), tmp_path)
    write(tmp_path / "data.yaml", "names:\n\t0: cat\n\t1: dog\n")
    with pytest.raises(MaskwrightError) as raised:
        check(tmp_path)
    (problem,) = problems(raised.value, "classes")
    assert problem.files == ("data.yaml",)
    assert "not valid YAML" in problem.message


def test_a_class_file_that_is_not_unicode_is_named(tmp_path):
    write(with_masks(tmp_path, stripes()) / "classes.txt", "фон\nпуть\nлуг".encode("cp1251"))
    (problem,) = problems(check(tmp_path), "classes")
    assert problem.files == ("classes.txt",)
    assert "UTF-8" in problem.message


def test_our_own_predictions_are_no_labels_until_they_are_corrected(trained, tmp_path):
    data = shutil.copytree(trained[0] / "train", tmp_path / "data")
    for seed in (50, 51):
        save(data / "new" / f"x{seed}.png", blobs(seed)[0])
    masks = maskwright.predict(trained[1], data / "new", out=data / "predicted").masks
    result = check(data)
    assert result.pairs == 6
    assert reasons(result)["predicted/x50.png"] == "unedited masks from `predict`"
    assert any("2 unedited masks" in text for text in result.assumptions)
    assert problems(check(data, masks="predicted"), "predictions")[0].files == (
        "predicted/x50.png",
        "predicted/x51.png",
    )
    save(masks[0], stripes((0, 3, 7), (40, 48)))
    assert check(data).pairs == 7


def test_a_run_among_the_images_hides_only_its_own_files(trained, tmp_path):
    blob_set(tmp_path / "north", 3)
    blob_set(tmp_path / "south", 2, seed=1)
    shutil.copytree(trained[1], tmp_path / "north", dirs_exist_ok=True)
    save(tmp_path / "north" / "review" / "suspect-01.jpg", noise())
    result = check(tmp_path)
    assert (result.pairs, result.ok) == (5, True)
    assert not problems(result, "unlabelled")
    assert not problems(result, "unsupported")


def test_a_mask_is_empty_if_it_holds_only_the_class_that_is_called_the_background(tmp_path):
    with_masks(tmp_path, stripes((0, 1)), stripes((0, 1, 1)), stripes((0,)), stripes((1,)))
    write(tmp_path / "classes.txt", "road\nbackground")
    (warning,) = problems(check(tmp_path), "empty-mask")
    assert warning.files == ("masks/3.png",)
