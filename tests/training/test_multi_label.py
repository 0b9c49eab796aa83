"""Training on classes that overlap, through each kind of stage."""

import numpy as np
import pytest
import torch
from helpers import save

import maskwright
from maskwright import train
from maskwright.schema.model_config import ModelConfig

pytestmark = pytest.mark.slow
SMALL = {"model.scale": 1, "model.blocks": 3, "validation_tiles": 2, "cached_views": 3}


def crossing(seed):
    """A red bar that crosses a green one, and the mask of each."""
    rng = np.random.default_rng(seed)
    masks = np.zeros((40, 48, 2), bool)
    top, left = rng.integers(2, 24, 2)
    masks[top : top + 14, :, 0], masks[:, left : left + 16, 1] = True, True
    image = rng.integers(60, size=(40, 48, 3), dtype=np.uint8)
    image[..., :2] += np.uint8(150) * masks
    return image, masks


@pytest.fixture
def data(tmp_path):
    for seed in range(9):
        image, masks = crossing(seed)
        split = tmp_path / "data" / ("train" if seed > 2 else "val")
        save(split / "images" / f"{seed}.png", image)
        for index, name in enumerate(["across", "down"]):
            save(split / "masks" / name / f"{seed}.png", masks[..., index] * np.uint8(255))
    for seed in range(50, 58):
        save(tmp_path / "new" / f"{'abcdefgh'[seed - 50] * 5}.png", crossing(seed)[0])
    return tmp_path / "data"


def briefly(data, out, **options):
    plan = train(data, overlapping=True, steps=400, dry_run=True, **options).plan
    stages = tuple(
        stage.replace(steps=5, **({"window": 2, "batch": 16} if stage.is_on_tokens else {"batch": 2}))
        for stage in plan.stages
    )
    plan.replace(stages=stages, unlabelled_views=min(plan.unlabelled_views, 3)).save(out.with_suffix(".json"))
    return train(data, out=out, overlapping=True, plan=out.with_suffix(".json"), unlabelled=options.get("unlabelled"))


def test_both_classes_are_learned_where_they_cross_and_a_student_learns_them_too(data, tmp_path):
    run = train(data, out=tmp_path / "run", overlapping=True, model="tiny", steps=60)
    assert len(ModelConfig.in_folder(run.run / "model").thresholds) == 2
    assert "thresholds were fitted on these labels" in run.scores.note
    image, masks = crossing(99)
    found = maskwright.load(run).predict(image)
    assert (found == masks).mean() > 0.98
    assert found[masks.all(2)].mean() > 0.98

    student = maskwright.distill(run, out=tmp_path / "student", model="tiny", steps=60, unlabelled=tmp_path / "new")
    assert (maskwright.load(student).predict(image) == masks).mean() > 0.97


def test_a_head_pseudo_labels_and_a_detail_network_train_without_waiting_for_a_gpu(data, tmp_path, cuda):
    settings = SMALL | {"model.detail": [8, 16]}
    run = briefly(data, tmp_path / "run", model="dinov2-small", unlabelled=tmp_path / "new", set=settings)
    assert {"head", "unlabelled", "detail"} <= {stage.name for stage in run.plan.stages}
    assert [item.name for item in run.scores.classes] == ["across", "down"]


def test_a_users_loss_gets_a_plane_for_each_class(data, tmp_path):
    seen = []

    def loss(logits, labels):
        seen.append(labels)
        assert labels.shape == logits.shape
        return torch.nn.functional.binary_cross_entropy_with_logits(logits[labels >= 0], labels[labels >= 0].float())

    train(data, out=tmp_path / "run", overlapping=True, model=torch.nn.Conv2d(3, 2, 1), loss=loss, steps=2, score=False)
    assert (seen[0] == 1).all(1).any()
