"""`distill`."""

import shutil
import sys

import pytest
import torch
from helpers import blob_set, blobs, cli, same, save, weights
from torch import nn

import maskwright
from maskwright import kit
from maskwright.training import loop
from maskwright.training.teaching import soft_loss


def test_a_student_learns_from_its_teacher_what_no_label_shows(trained, tmp_path, capsys, monkeypatch):
    for seed in range(3):
        save(tmp_path / "new" / f"{seed}.png", blobs(900 + seed)[0])
    shutil.copy(next((trained[0] / "test" / "images").iterdir()), tmp_path / "new")
    monkeypatch.setattr("maskwright.training.stage.default_loss", lambda *_: (lambda *_: 0, None))
    code, result, said = cli(capsys, "distill", trained[1], tmp_path / "new", "--out", tmp_path / "run", "--steps", 60)
    assert code == 0
    assert result["scores"]["miou"] > 0.7
    assert result["scores"]["held_out"] is True
    assert all(text in said for text in ("Left out 1 image", "3 of 3 unlabelled"))
    assert maskwright.evaluate(tmp_path / "run", split="all").images == 11


def test_distilling_goes_on_exactly_without_its_teacher(trained, tmp_path, monkeypatch):
    teacher, new = shutil.copytree(trained[1], tmp_path / "teacher"), blob_set(tmp_path / "new", 2, seed=8) / "images"
    maskwright.distill(teacher, new, out=tmp_path / "whole", steps=4, model="compact", score=False)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "validate", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            maskwright.distill(teacher, new, out=tmp_path / "broken", steps=4, model="compact")
    shutil.rmtree(teacher)
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "cold"))
    maskwright.resume(tmp_path / "broken", score=False)
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))


def test_the_soft_loss_is_cross_entropy_where_the_teacher_has_answered():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(-1, 3, (2, 4, 4))
    answer = 255 * nn.functional.one_hot(labels + 1, 4)[..., 1:].permute(0, 3, 1, 2)
    doubled = logits.repeat_interleave(2, 2).repeat_interleave(2, 3)
    torch.testing.assert_close(soft_loss(doubled, answer), kit.cross_entropy(logits, labels, ignore_index=-1))
