"""`train --unlabelled`."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import blob_set, blobs, same, save, stop_at, weights
from safetensors.torch import load_file

from maskwright import MaskwrightError, report, resume, train
from maskwright.models.targets import ClassTarget
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Plan
from maskwright.training import feeds
from maskwright.training.batch import Batch
from maskwright.training.pseudo_labels import with_self_training
from maskwright.training.validation import Validator

SMALL = {"model.scale": 1, "model.blocks": 3, "model.detail": [], "validation_tiles": 2}


@pytest.fixture
def folders(tmp_path):
    for seed in range(50, 58):
        save(tmp_path / "new" / f"{'abcdefgh'[seed - 50] * 5}.png", blobs(seed)[0])
    return {"data": blob_set(tmp_path / "data", 6), "unlabelled": tmp_path / "new"}


@pytest.fixture
def plan(folders, tmp_path):
    found = train(**folders, steps=400, set=SMALL, dry_run=True, checkpoint_every=2).plan
    assert [stage.name for stage in found.stages] == ["head", "unlabelled", "unlabelled-refit"]
    stages = tuple(stage.replace(steps=3, window=2, batch=16) for stage in found.stages)
    found.replace(stages=stages, cached_views=4, unlabelled_views=4).save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.mark.slow
@pytest.mark.parametrize("helps", [True, False])
def test_validation_decides_whether_they_stay_and_a_broken_run_ends_the_same(
    folders, plan, tmp_path, monkeypatch, helps
):
    monkeypatch.setattr(
        Validator, "score", lambda _, stage: 0.5 + bool(stage.unlabelled) * (0.001 if helps else -0.001)
    )
    taught = []

    def noted(*arguments):
        taught.append(arguments[-1])
        return with_self_training(*arguments)

    monkeypatch.setattr(feeds, "with_self_training", noted)
    train(**folders, out=tmp_path / "whole", plan=plan, score=False)
    assert len(taught) == 1 + helps
    best = torch.load(tmp_path / "whole/checkpoints/best.pt", weights_only=True)
    assert best["step"] == (6 if helps else 3)
    held_out = load_file(tmp_path / "whole/model-before-refit/model.safetensors")
    assert all(value.equal(held_out[key]) for key, value in best["objects"]["model"].items())

    for step in (5, 7, 9):
        with pytest.raises(KeyboardInterrupt):
            train(**folders, out=tmp_path / "broken", plan=plan, sink=stop_at(step))
    resume(tmp_path / "broken", score=False)
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))
    report(tmp_path / "broken")
    assert ("stay in use" if helps else "is undone") in (tmp_path / "broken/report.html").read_text()


@pytest.fixture
def taught_plan(folders, tmp_path):
    found = train(**folders, model="compact", steps=400, set={"model.scale": 0.8}, dry_run=True).plan

    def short(plan, **changes):
        stages = tuple(stage.replace(steps=2, **changes) for stage in plan.stages)
        return plan.replace(stages=stages, validation_tiles=1, checkpoint_every=1)

    teacher = short(found.teacher.plan).override(SMALL | {"cached_views": 2})
    short(found, batch=2).replace(teacher=found.teacher.replace(plan=teacher)).save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.mark.slow
@pytest.mark.parametrize("helps", [True, False])
def test_a_student_trains_its_own_teacher_and_ends_the_same_if_that_is_broken_off(
    folders, taught_plan, tmp_path, monkeypatch, helps
):
    monkeypatch.setattr(Validator, "score", lambda _, stage: 0.5 + bool(stage.unlabelled) * (0.01 if helps else -0.01))
    taught, distillation_loss = [], ClassTarget.distillation_loss
    monkeypatch.setattr(ClassTarget, "distillation_loss", lambda *given: taught.append(1) or distillation_loss(*given))
    train(**folders, out=tmp_path / "whole", plan=taught_plan, score=False)
    assert len(taught) == (4 if helps else 2)
    assert (tmp_path / "whole/model-teacher/model.json").exists()
    assert not (tmp_path / "whole/teacher-in-training").exists()

    with monkeypatch.context() as patch:
        patch.setattr(Validator, "score", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(**folders, out=tmp_path / "broken", plan=taught_plan)
    assert list((tmp_path / "broken/teacher-in-training/checkpoints").glob("step-*"))
    resume(tmp_path / "broken", score=False)
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))


@pytest.mark.slow
def test_a_plan_that_cannot_judge_them_or_has_none_is_refused(folders, plan, tmp_path):
    with pytest.raises(MaskwrightError, match="must be validated"):
        train(**folders, out=tmp_path / "run", plan=plan, set={"validations": 0})
    with pytest.raises(MaskwrightError, match="Pass --unlabelled"):
        train(folders["data"], out=tmp_path / "run", plan=plan)
    with pytest.raises(MaskwrightError, match="--folds"):
        train(**folders, out=tmp_path / "run", folds=2)
    assert not (tmp_path / "run").exists()
    assert Plan.load(plan).unlabelled_views


def test_only_confident_answers_on_pixels_with_data_become_labels():
    logits = torch.tensor([[9.0, 0, 0], [0, 0, 9], [1, 0, 0], [0, 9, 0]]).T.reshape(1, 3, 1, 4)
    head = SimpleNamespace(decode=lambda *_: logits)
    model = SimpleNamespace(device=torch.device("cpu"), token_head=head, target=ClassTarget(None))
    tokens = torch.ones(1, 1, 1, 1000).half()
    known = Batch(tokens=tokens, labels=torch.ones(1, 1, 4).short())
    unknown = Batch(tokens=tokens, labels=torch.tensor([[[0, 0, 0, IGNORE]]]).short())
    (batch,) = with_self_training([known], [unknown], model, "fp32", (0,), range(1))
    assert batch.labels[:, 0].tolist() == [[1, 1, 1, 1], [0, 2, IGNORE, IGNORE]]
    assert batch.tokens[0].equal(tokens[0])
    assert (batch.tokens[1] == 0).float().mean() == pytest.approx(0.5, abs=0.05)
