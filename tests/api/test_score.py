"""`score`."""

import re
from itertools import product

import pytest
from helpers import save, stripes, write

import maskwright
from maskwright import MaskwrightError


def test_score_counts_stray_classes_and_misses_and_skips_nothing_silently(tmp_path):
    for name, truth, guess in (("a", (0, 1, 255, 1), (0, 255, 1, 2)), ("b", (0, 0, 1, 1), (0, 0, 1, 1))):
        save(tmp_path / "true" / f"{name}_mask.png", stripes(truth, (1, 4)))
        save(tmp_path / "guess" / f"{name}_pred.png", stripes(guess, (1, 4)))
    scores = maskwright.score(tmp_path / "guess", tmp_path / "true")
    assert [item.iou for item in scores.classes] == [1.0, 0.5, 0.0]
    assert scores.unpredicted == (0, 1, 0)
    save(tmp_path / "true" / "c_mask.png", stripes((0, 1), (1, 4)))
    with pytest.raises(MaskwrightError, match=r"no prediction.*c_mask"):
        maskwright.score(tmp_path / "guess", tmp_path / "true")
    save(tmp_path / "guess" / "c_pred.png", stripes((0, 1), (2, 8)))
    with pytest.raises(MaskwrightError, match="is 2x8"):
        maskwright.score(tmp_path / "guess", tmp_path / "true")
    assert maskwright.score(tmp_path / "guess", tmp_path / "true", skip_bad=True).images == 2


@pytest.mark.parametrize(("truth", "guess"), [((0, 1), (0, 255)), ((0, 255), (0, 1))])
def test_score_matches_the_two_ways_to_write_an_object(tmp_path, truth, guess):
    paths = [save(tmp_path / name / "a.png", stripes(values)) for name, values in (("guess", guess), ("true", truth))]
    assert maskwright.score(*(path.parent for path in paths)).miou == maskwright.score(*paths).miou == 1


def lone_masks(folder, names, wrong=()):
    for name in names:
        save(folder / "true" / f"{name}.png", stripes((0, 1)))
        save(folder / "guess" / f"{name}.png", stripes((1, 0) if name in wrong else (0, 1)))
    return folder / "guess", folder / "true"


def test_masks_without_images_form_the_groups_that_are_asked_for(tmp_path):
    folders = lone_masks(tmp_path, [f"z{patient}_{view}" for patient in range(3) for view in "ab"])
    assert maskwright.score(*folders).groups == 6
    assert maskwright.score(*folders, group=r"z\d").groups == 3
    with pytest.raises(MaskwrightError, match="--group q matches no"):
        maskwright.score(*folders, group="q")


def test_masks_without_images_are_split_by_the_lists_that_are_asked_for(tmp_path):
    guess, true = lone_masks(tmp_path, "abc", wrong="a")
    write(true / "lists" / "train.txt", "a")
    write(true / "lists" / "val.txt", "b\nc")
    scores = maskwright.score(guess, true, split="val", split_lists="lists/*.txt")
    assert (scores.images, scores.miou) == (2, 1)
    with pytest.raises(MaskwrightError, match="no split 'test'"):
        maskwright.score(guess, true, split="test", split_lists="lists/*.txt")
    with pytest.raises(MaskwrightError, match="--split-lists"):
        maskwright.score(guess, true, split_lists="absent/*.txt")


@pytest.mark.parametrize("overlapping", [None, True])
@pytest.mark.parametrize("guess", ["{}/seg.png", "{}.png", "{}/ct.png"])
def test_masks_may_lie_in_a_folder_for_each_case(tmp_path, guess, overlapping):
    for case, values in {"case1": (0, 1, 2), "case2": (2, 0, 1), "case3": (1, 2, 0)}.items():
        save(tmp_path / "true" / case / "seg.png", stripes(values))
        save(tmp_path / "guess" / guess.format(case), stripes(values))
    scores = maskwright.score(tmp_path / "guess", tmp_path / "true", overlapping=overlapping)
    assert (scores.images, scores.miou, scores.classes[-1].name) == (3, 1, "2")


@pytest.mark.parametrize(
    ("name", "remedy", "flags", "mean"),
    [
        ("{organ}/{case}.png", "pass --overlapping", {"overlapping": True}, 0.5),
        ("{case}/{organ}.png", "--masks '**/liver.png'", {"masks": "**/liver.png"}, 1),
    ],
)
def test_masks_of_several_classes_are_not_pooled_in_silence(tmp_path, name, remedy, flags, mean):
    for case, organ in product(("01", "02"), ("liver", "spleen")):
        save(tmp_path / "true" / name.format(case=case, organ=organ), stripes((0, 255)))
        save(
            tmp_path / "guess" / name.format(case=case, organ=organ),
            stripes((0, 255) if organ == "liver" else (255, 0)),
        )
    folders = tmp_path / "guess", tmp_path / "true"
    with pytest.raises(MaskwrightError, match=f"liver, spleen are classes .*{re.escape(remedy)}"):
        maskwright.score(*folders)
    assert maskwright.score(*folders, **flags).miou == mean
    assert maskwright.score(*folders, overlapping=False).images == 4
