"""Other data's classes against a model's, and predictions' against their labels'."""

import numpy as np
import pytest
from helpers import COLORS, blob_set, blobs, cli, save, stripes, with_masks, write
from label_forms import UNNAMED_BINARY_FORMS, Scenes, index_masks, labelme, yolo

import maskwright
from maskwright import MaskwrightError, evaluate

SCENES = Scenes.random(7, ["pond", "bush"])


def model_of(data, **options):
    return maskwright.train(data, out=data.parent / "run", model="tiny", steps=1, score=False, **options)


def written(folder, form, scenes=SCENES):
    form(scenes, folder)
    return folder


def pixels(scores):
    return {item.name: item.pixels for item in scores.classes}


def test_masks_meet_a_model_of_shapes_by_name_from_a_side_file_or_a_flag(tmp_path, capsys):
    run = model_of(written(tmp_path / "shapes", labelme))
    masks = written(tmp_path / "masks", index_masks)
    assert pixels(evaluate(run, masks)) == SCENES.pixels()
    names = (masks / "classes.txt").rename(tmp_path / "names.txt")
    assert pixels(evaluate(run, masks, classes=names)) == SCENES.pixels()
    assert "no name in common" in cli(capsys, "evaluate", run.run, masks)[2]


def test_noisy_masks_of_255_meet_a_model_of_1(tmp_path):
    for name in ("clean", "noisy"):
        for seed in range(3):
            image, labels = blobs(seed, classes=2)
            save(tmp_path / name / "images" / f"{seed}.png", image)
            save(tmp_path / "clean" / "masks" / f"{seed}.png", labels)
            save(tmp_path / "noisy" / "masks" / f"{seed}.jpg", labels * 255, quality=85)
    run = model_of(tmp_path / "clean")
    assert evaluate(run, tmp_path / "noisy").confusion == evaluate(run, tmp_path / "clean").confusion
    assert maskwright.score(tmp_path / "noisy" / "masks", tmp_path / "clean" / "masks").miou == 1


def test_255_is_a_question_if_it_was_void_in_training(tmp_path):
    run = model_of(blob_set(tmp_path / "data", 3, values=(0, 1, 255)))
    other = blob_set(tmp_path / "other", 2, values=(0, 255))
    with pytest.raises(MaskwrightError, match=r"--ignore 255.*255 -> 1"):
        evaluate(run, other)
    assert pixels(evaluate(run, other, ignore=255))["foreground"] == 0
    assert pixels(evaluate(run, other, classes=write(tmp_path / "map.txt", "255 -> 1")))["foreground"] == 448


def test_other_names_stop_with_both_lists_and_a_class_file_can_match_them(tmp_path):
    write(blob_set(tmp_path / "data", 2) / "classes.txt", "background\nroad\ntree")
    write(blob_set(tmp_path / "other", 2) / "classes.txt", "background\nwater\nbuilding")
    run = model_of(tmp_path / "data")
    for skip_bad in (False, True):
        with pytest.raises(
            MaskwrightError, match=r"data: .*water \(1\), building \(2\).*model: .*road \(1\), tree \(2\)"
        ):
            evaluate(run, tmp_path / "other", skip_bad=skip_bad)
    table = write(tmp_path / "to.csv", "value,name,to\n0,background,\n1,water,tree\n2,building,road")
    rows = evaluate(run, tmp_path / "data").confusion
    assert evaluate(run, tmp_path / "other", classes=table).confusion == (rows[0], rows[2], rows[1])


def test_a_class_file_merges_and_ignores_shapes_for_a_model_of_shapes(tmp_path):
    run = model_of(written(tmp_path / "data", labelme))
    other = written(tmp_path / "other", labelme, Scenes.random(8, ["lake", "bush", "blur"]))
    table = write(tmp_path / "to.csv", "name,to\nlake,pond\nbush,\nblur,ignore")
    expected = Scenes.random(8, ["pond", "bush", "blur"]).pixels()
    del expected["blur"]
    assert pixels(evaluate(run, other, classes=table)) == expected


def test_what_training_ignored_or_merged_is_so_in_other_data_of_the_same_values(tmp_path):
    merges = write(tmp_path / "merge.txt", "2 -> 1")
    run = model_of(blob_set(tmp_path / "data", 2, values=(0, 1, 2, 11)), classes=merges, ignore=11)
    other = blob_set(tmp_path / "other", 2, values=(0, 1, 2, 11))
    assert evaluate(run, other).confusion == evaluate(run, tmp_path / "data").confusion


def test_data_that_lacks_a_class_still_counts_predictions_of_it(trained, tmp_path):
    for seed in range(2):
        image, labels = blobs(seed)
        save(tmp_path / "images" / f"{seed}.png", image)
        save(tmp_path / "masks" / f"{seed}.png", np.array([0, 0, 7], np.uint8)[labels])
    scores = evaluate(trained[1], tmp_path)
    assert [item.pixels > 0 for item in scores.classes] == [True, False, True]
    assert scores.classes[1].iou == 0


def test_yolos_places_are_not_a_models_values(tmp_path):
    (written(tmp_path / "data", index_masks) / "classes.txt").unlink()
    (written(tmp_path / "other", yolo) / "data.yaml").unlink()
    with pytest.raises(MaskwrightError, match="Classes of the model"):
        evaluate(model_of(tmp_path / "data"), tmp_path / "other")


def test_colours_meet_the_palette_that_a_model_trained_on(tmp_path):
    for seed in range(2):
        image, labels = blobs(seed)
        for name in ("palette", "rgb"):
            save(tmp_path / name / "images" / f"{seed}.png", image)
        save(tmp_path / "palette" / "masks" / f"{seed}.png", labels, COLORS)
        save(tmp_path / "rgb" / "masks" / f"{seed}.png", COLORS[labels])
    run = model_of(tmp_path / "palette")
    assert evaluate(run, tmp_path / "rgb").confusion == evaluate(run, tmp_path / "palette").confusion


def test_class_2_alone_is_not_the_object_of_a_binary_model(tmp_path):
    run = model_of(written(tmp_path / "data", UNNAMED_BINARY_FORMS[0], Scenes.random(1, ["a"])))
    with pytest.raises(MaskwrightError, match="no known class: 2"):
        evaluate(run, blob_set(tmp_path / "other", 1, values=(0, 2)))


@pytest.mark.parametrize(
    ("trained_on", "options", "subset", "names"),
    [
        ((1, 2, 3), {}, (1, 2), "road\ntree\nwater"),
        ((0, 1, 2, 3), {"ignore": 0}, (0, 1, 2), "road\ntree\nwater"),
        ((0, 1, 255), {}, (1, 255), "background\ncrack"),
        ((0, 1, 2, 3), {}, (0, 1, 2, 3), "background\nother\nroad\nother"),
        ((0, 1, 2, 255), {}, (0, 255), "background\nroad\ntree"),
    ],
)
def test_a_subset_with_the_same_list_of_names_is_read_as_in_training(tmp_path, trained_on, options, subset, names):
    write(with_masks(tmp_path / "data", stripes(trained_on)) / "classes.txt", names)
    write(with_masks(tmp_path / "subset", stripes(subset)) / "classes.txt", names)
    scores = evaluate(model_of(tmp_path / "data", **options), tmp_path / "subset")
    assert [item.pixels for item in scores.classes] == [(stripes(subset) == c.value).sum() for c in scores.classes]


@pytest.mark.parametrize(("truth", "predicted"), [(2, 1), (1, 2), (128, 255), ((250, 0, 0), (0, 250, 0))])
def test_another_class_alone_is_no_perfect_prediction(tmp_path, truth, predicted):
    for name, value in (("truth", truth), ("predicted", predicted)):
        save(tmp_path / name / "a.png", np.multiply.outer(stripes((0, 1)), np.array(value, np.uint8)))
    scores = maskwright.score(tmp_path / "predicted", tmp_path / "truth")
    assert sorted(item.iou for item in scores.classes) == [0, 0, 1]


def test_predictions_in_another_tools_palette_go_by_index(tmp_path):
    save(tmp_path / "truth" / "a.png", stripes(), COLORS[:3])
    save(tmp_path / "predicted" / "a.png", stripes(), COLORS[[0, 2, 3]])
    assert maskwright.score(tmp_path / "predicted", tmp_path / "truth").miou == 1


def test_transparency_in_a_subset_without_background_stays_no_label(tmp_path):
    for name, indices in (("data", (0, 1, 2, 3)), ("subset", (1, 1, 2, 3))):
        with_masks(tmp_path / name, np.dstack([COLORS[stripes(indices)], stripes((255, 255, 255, 0))]))
    assert [item.pixels for item in evaluate(model_of(tmp_path / "data"), tmp_path / "subset").classes] == [0, 256, 512]


def test_numbers_that_could_be_names_or_values_are_a_question(tmp_path):
    run = model_of(written(tmp_path / "data", labelme, Scenes.random(1, ["2", "3", "4"])))
    scores = evaluate(run, with_masks(tmp_path / "names", stripes((0, 2, 4, 4))))
    assert pixels(scores) == {"background": 256, "2": 256, "3": 0, "4": 512}
    with pytest.raises(MaskwrightError, match="could be the names or the values"):
        evaluate(run, with_masks(tmp_path / "either", stripes((0, 2, 3))))


def test_a_move_onto_a_value_that_training_renumbered_is_a_question(tmp_path):
    moves = write(tmp_path / "moves.txt", "1 -> 0\n2 -> 1\n3 -> 2")
    run = model_of(with_masks(tmp_path / "data", stripes((1, 2, 3))), classes=moves)
    with pytest.raises(MaskwrightError, match="no known class: 2"):
        evaluate(run, with_masks(tmp_path / "other", stripes((1, 2, 9))), classes=write(moves, "9 -> 2"))


def test_names_that_training_merged_or_changed_need_no_class_file_again(tmp_path):
    for name in ("data", "other"):
        write(with_masks(tmp_path / name, stripes((0, 1, 2, 3))) / "classes.txt", "background\ncar\ntruck\nperson")
    table = write(tmp_path / "to.csv", "value,name,to\n0,background,\n1,car,\n2,truck,car\n3,person,")
    run = model_of(tmp_path / "data", classes=table)
    assert pixels(evaluate(run, tmp_path / "other")) == {"background": 256, "car": 512, "person": 256}
    write(table, "background\ncar\ntruck\nhuman")
    run = model_of(tmp_path / "data", classes=table, overwrite=True)
    table.unlink()
    assert pixels(evaluate(run))["human"] == 256


def test_predictions_with_a_class_file_are_scored_by_name(tmp_path):
    truth = written(tmp_path / "truth", index_masks)
    other = written(tmp_path / "other", index_masks, SCENES.in_order(["bush", "pond"]))
    (other / "classes.txt").rename(other / "masks" / "classes.txt")
    assert maskwright.score(other / "masks", truth).miou == 1
    write(other / "masks" / "classes.txt", "background\nwater\nbuilding")
    with pytest.raises(MaskwrightError, match="Classes of the labels"):
        maskwright.score(other / "masks", truth)
