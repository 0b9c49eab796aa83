"""`distill`."""

import shutil
import sys

import numpy as np
import pytest
from helpers import blob_set, blobs, cli, same, save, weights

import maskwright
from maskwright.models.targets import ClassTarget
from maskwright.schema.run_record import DataRecord
from maskwright.training.validation import Validator


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_what_no_label_shows(trained, tmp_path, capsys, monkeypatch):
    for seed in range(3):
        save(tmp_path / "new" / f"{seed}.png", blobs(900 + seed)[0])
    shutil.copy(next((trained[0] / "test" / "images").iterdir()), tmp_path / "new")
    monkeypatch.setattr(ClassTarget, "class_loss", lambda *_: 0)
    code, result, said = cli(capsys, "distill", trained[1], tmp_path / "new", "--out", tmp_path / "run", "--steps", 60)
    assert code == 0
    assert result["scores"]["miou"] > 0.7
    assert result["scores"]["held_out"] is True
    assert all(text in said for text in ("Left out 1 image", "3 of 3 unlabelled"))
    assert f"Teacher: mIoU {100 * maskwright.resume(trained[1]).scores.miou:.1f}, " in said
    assert f"Student: mIoU {100 * result['scores']['miou']:.1f}, " in said
    assert maskwright.evaluate(tmp_path / "run", split="all").images == 11


@pytest.mark.slow
def test_distilling_goes_on_exactly_without_its_teacher(trained, tmp_path, monkeypatch):
    teacher, new = shutil.copytree(trained[1], tmp_path / "teacher"), blob_set(tmp_path / "new", 2, seed=8) / "images"
    maskwright.distill(teacher, new, out=tmp_path / "whole", steps=4, model="compact", score=False)
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "score", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            maskwright.distill(teacher, new, out=tmp_path / "broken", steps=4, model="compact")
    shutil.rmtree(teacher)
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "cold"))
    maskwright.resume(tmp_path / "broken", score=False)
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))


@pytest.mark.slow
def test_a_teachers_answers_reach_the_student_in_a_scene_that_is_split_in_parts(tmp_path, monkeypatch):
    tiles = [[blobs(4 * row + column) for column in range(4)] for row in range(4)]
    for index, kind in enumerate(("images", "masks")):
        save(
            tmp_path / "data" / kind / "scene.png",
            np.vstack([np.hstack([tile[index] for tile in row]) for row in tiles]),
        )
    maskwright.train(tmp_path / "data", out=tmp_path / "teacher", model="tiny", steps=2, score=False)
    assert DataRecord.load(tmp_path / "teacher/data.json").cuts
    answers, loss = [], ClassTarget.distillation_loss
    monkeypatch.setattr(ClassTarget, "distillation_loss", lambda *given: answers.append(given[2].any()) or loss(*given))
    maskwright.distill(tmp_path / "teacher", out=tmp_path / "student", steps=2, score=False)
    assert answers == [True, True]
