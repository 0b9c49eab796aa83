"""Fine-tuning on new images and classes, and comparing the result with the first model."""

import json
import shutil

import numpy as np
import pytest
import torch
from exports import untrained
from helpers import blob_set, blobs, cli, save, understood, write
from PIL import Image

import maskwright
from maskwright import MaskwrightError
from maskwright.models.segmenter import Segmenter
from maskwright.models.starting_weights import StartingWeights
from maskwright.schema.classes import Class
from maskwright.schema.counts import ImageCounts
from maskwright.schema.run_record import DataRecord
from maskwright.scoring.intervals import paired_differences


def test_fine_tuning_holds_out_only_images_that_the_first_model_has_not_seen(tmp_path, capsys):
    first = maskwright.train(blob_set(tmp_path / "data", 14), out=tmp_path / "first", model="tiny", steps=9)
    options = {"init": first, "steps": 2}
    capsys.readouterr()
    assert maskwright.train(tmp_path / "data", out=tmp_path / "same", **options).scores.held_out is False
    assert "none can give a held-out score" in capsys.readouterr().err.partition("Plan,")[0]
    for seed in range(200, 206):
        image, labels = blobs(seed)
        name = np.random.default_rng(seed).bytes(4).hex()
        save(tmp_path / "data/images" / f"new{name}.png", image)
        save(tmp_path / "data/masks" / f"new{name}.png", labels)
    second = maskwright.train(tmp_path / "data", out=tmp_path / "second", **options)
    held = [name for name, split in DataRecord.load(second.run / "data.json").splits.items() if split == "val"]
    assert held
    assert all("new" in name for name in held)
    assert second.scores.held_out
    assert maskwright.evaluate(second).confusion == second.scores.confusion
    compared = maskwright.compare(first, second)
    assert (compared.images, compared.differences[0].miou) == (len(held), pytest.approx(second.scores.miou))


def test_a_model_away_from_its_run_is_held_out_only_where_its_training_images_are_known(trained, tmp_path):
    data, run = trained
    alone, new = (
        shutil.copytree(run / "model", tmp_path / "alone"),
        blob_set(tmp_path / "new", 4, seed=77, values=(0, 3, 7)),
    )
    assert [maskwright.evaluate(alone, one).held_out for one in (data, new)] == [False, True]
    (alone / "seen.json").unlink()
    tuned = maskwright.train(new, out=tmp_path / "tuned", init=alone, steps=1)
    moved = shutil.copytree(tuned.run / "model", tmp_path / "moved")
    for scores in (tuned.scores, maskwright.evaluate(alone, data), maskwright.evaluate(moved, data)):
        assert scores.held_out is None
        assert "Not known to be held out" in scores.text.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [("tiny", {"objects": True}), ("compact", {}), ("fpn", {}), ("dinov2-small", {"blocks": 3, "detail": ()})],
)
@torch.no_grad()
def test_old_classes_keep_their_outputs_when_one_is_added_before_them(tmp_path, name, changes):
    old = untrained(name, pretrained=False, **changes)
    items = [item.replace(name=label) for item, label in zip(old.config.classes.items, "abc", strict=True)]
    old.config = old.config.replace(classes=old.config.classes.replace(items=items))
    old.save(tmp_path / "old")
    classes = old.config.classes.replace(items=[items[0], Class(name="new", value=9, color="#000000"), *items[1:]])
    new = Segmenter(old.config.replace(classes=classes)).eval()
    StartingWeights.find(tmp_path / "old").load_into(new)
    pixels = 255 * torch.rand(1, 3, 64, 64)
    before, after = old(pixels, all_channels=True), new(pixels, all_channels=True)
    torch.testing.assert_close(after[:, [0, 2, 3]].softmax(1), before[:, :3].softmax(1), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(after[:, 4:], before[:, 3:])


@pytest.mark.parametrize("seed", range(12))
def test_two_runs_compare_as_mirror_images(seed):
    rng = np.random.default_rng(seed)
    true = rng.integers(100, size=(7, 3)) * (rng.random((7, 3)) < 0.6)

    def scored():
        right = (true * rng.random(true.shape)).astype(int)
        rows = zip(right.tolist(), true.tolist(), (right + rng.integers(9, size=true.shape)).tolist(), strict=True)
        return [
            ImageCounts(name=str(n), group=str(n), digest="", right=r, true=t, predicted=p)
            for n, (r, t, p) in enumerate(rows)
        ]

    first, second = scored(), scored()
    for there, back in zip(
        *(paired_differences(a, range(3), b, range(3)) for a, b in ((first, second), (second, first))), strict=True
    ):
        assert there[:2] == back[:2][::-1]
        assert there.interval == (back.interval and (-back.interval[1], -back.interval[0]))


@pytest.mark.slow
def test_after_a_class_is_added_the_models_are_compared_on_those_that_they_share(trained, tmp_path, capsys):
    for seed, (split, number) in enumerate({"train": 4, "test": 6}.items(), 30):
        blob_set(tmp_path / "data" / split, number, seed=seed, values=(0, 3, 7, 9))
    second = maskwright.train(tmp_path / "data", out=tmp_path / "second", init=trained[1], steps=20)
    code, found, said = cli(capsys, "compare", trained[1], second.run, "--report", tmp_path / "page.html")
    assert (code, found["images"], "also has 9: IoU" in said) == (0, 6, True)
    assert found["unshared"] == {"9": [None, pytest.approx(second.scores.classes[3].iou)]}
    assert "not compared" in (tmp_path / "page.html").read_text()
    (difference,) = found["differences"]
    assert [one["name"] for one in difference["classes"]] == ["0", "3", "7"]
    for run, key in ((trained[1], "first"), (second.run, "iou")):
        alone = maskwright.evaluate(run, tmp_path / "data/test", ignore=9)
        assert [one[key] for one in difference["classes"]] == pytest.approx([one.iou for one in alone.classes[:3]])
    assert (tmp_path / "page.html").read_text().count("<figure>") == 3 * 6

    shutil.copytree(trained[1] / "model", tmp_path / "alone")
    back = maskwright.compare(second, tmp_path / "alone", data=tmp_path / "data/test").differences[0]
    assert back.difference == pytest.approx(-difference["difference"])


def test_the_background_of_partly_labelled_images_is_no_label_also_in_a_spec(tmp_path):
    data = blob_set(blob_set(tmp_path / "data", 2, values=(0, 1)), 3, seed=1)
    result, masks = understood(data, partial_labels="s0*")
    for name, mask in masks.items():
        stored = np.array(Image.open(data / "masks" / f"{name.split('/')[-1]}.png"))
        np.testing.assert_array_equal(mask, np.where(stored == 0, 255, stored) if "s0" in name else stored)
    assert result.classes[0].pixels == sum((mask == 0).sum() for mask in masks.values())
    maskwright.check(data, partial_labels="s0*", write_spec=tmp_path / "spec.yaml")
    assert maskwright.check(tmp_path / "spec.yaml").classes == result.classes

    write(blob_set(tmp_path / "streets", values=(1, 2)) / "classes.txt", "1 sky\n2 road")
    with pytest.raises(MaskwrightError, match="needs a background"):
        maskwright.train(tmp_path / "streets", partial_labels="s0*", dry_run=True)


@pytest.mark.parametrize(
    ("first", "values", "ignore", "uncovered"),
    [
        ("background", (0, 3, 7), "", 0),
        ("'0'", (0, 3, 7), "", 0),
        ("sky", (0, 3, 7), ", background", 255),
        ("sky", (1, 3, 7), "", 255),
    ],
)
def test_a_spec_lists_shapes_beside_masks(tmp_path, first, values, ignore, uncovered):
    image, indices = blobs(0)
    mask = np.array(values, np.uint8)[indices]
    mask[:2] = 255
    for name, pixels in {"old.png": image, "mask.png": mask, "new.png": blobs(1)[0]}.items():
        save(tmp_path / name, pixels)
    shapes = [{"label": "Cat", "shape_type": "rectangle", "points": [[4, 4], [20, 20]]}]
    write(tmp_path / "new.json", json.dumps({"shapes": shapes, "imagePath": "new.png"}))
    spec = f"""format: 1
pairs: [{{image: old.png, label: mask.png}}, {{image: new.png, label: new.json, labels: labelme}}]
classes: [{{name: {first}, value: {values[0]}}}, {{name: dog, value: 3}}, {{name: cat, value: 7}}]
ignore: [255{ignore}]"""
    _, masks = understood(write(tmp_path / "both.yaml", spec))
    new, old = (masks[name] for name in sorted(masks))
    np.testing.assert_array_equal(old, mask)
    assert (new[10, 10], new[30, 30]) == (7, uncovered)

    save(tmp_path / "mask.png", np.array([[200, 0, 0], [0, 0, 200], [0, 0, 200]], np.uint8)[indices])
    colors = "classes: [{name: cat, value: '#0000c8'}, {name: sky, value: '#c80000'}]"
    cat, sky = maskwright.check(write(tmp_path / "both.yaml", spec.partition("classes")[0] + colors)).classes
    assert (cat.pixels, sky.pixels) == ((indices > 0).sum() + (new == 7).sum(), (indices == 0).sum())
