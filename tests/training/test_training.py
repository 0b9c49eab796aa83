import numpy as np
import pytest
import torch
from helpers import blob_set, blobs, logged, same, save, stop_at, stripes, weights
from safetensors.torch import load_file
from torch import nn

import maskwright
from maskwright import MaskwrightError, kit, train
from maskwright.schema.plan import Plan
from maskwright.schema.run_record import DataRecord
from maskwright.training.loop import Loop

pytestmark = pytest.mark.slow

TINY = {"model": "tiny", "score": False}


@pytest.fixture
def data(tmp_path):
    return blob_set(tmp_path / "data", 6)


def test_a_stored_plan_gives_the_same_model_and_a_seed_another(data, tmp_path):
    train(data, out=tmp_path / "a", steps=8, **TINY)
    assert "auto" not in (tmp_path / "a" / "plan.json").read_text()
    train(data, out=tmp_path / "b", plan=tmp_path / "a" / "plan.json", score=False, workers=2)
    train(data, out=tmp_path / "c", steps=8, seed=1, **TINY)
    assert same(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert not same(weights(tmp_path / "a"), weights(tmp_path / "c"))


def test_a_run_broken_in_every_stage_ends_with_the_same_weights(data, tmp_path):
    plan = train(
        data,
        steps=400,
        model="dinov2-small",
        dry_run=True,
        checkpoint_every=2,
        set={"model.scale": 1, "model.blocks": 3, "model.detail": [8, 16]},
    ).plan
    tuning = plan.stages[1].replace(name="whole", kind="whole", crop=28, encoder_rate=1e-5, rate=1e-4)
    stages = (*plan.stages[:2], tuning, *plan.stages[2:])
    assert [stage.name for stage in stages] == ["head", "detail", "whole", "head-refit", "detail-refit"]
    plan.replace(
        stages=tuple(stage.replace(steps=3, batch=2 * stage.window**2) for stage in stages),
        cached_views=3,
        validations=1,
    ).save(file := tmp_path / "p.json")
    train(data, out=tmp_path / "whole", plan=file, score=False)
    for step in (3, 5, 9, 10, 12):
        with pytest.raises(KeyboardInterrupt):
            train(data, out=tmp_path / "broken", plan=file, sink=stop_at(step))
    result = train(data, out=tmp_path / "broken", plan=file, score=False)
    assert result.resumed_from == 10
    assert result.steps == 15
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))
    assert [(line["step"], line["loss"]) for line in logged(tmp_path / "broken")] == [
        (line["step"], line["loss"]) for line in logged(tmp_path / "whole")
    ]


def test_an_unfinished_run_refuses_other_data_or_settings_by_name(data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(data, out=tmp_path / "run", steps=8, sink=stop_at(3), **TINY)
    with pytest.raises(MaskwrightError, match="--steps was 8 and is 9"):
        train(data, out=tmp_path / "run", steps=9, **TINY)
    save(data / "masks" / "s0n1.png", stripes(size=(40, 48)))
    with pytest.raises(MaskwrightError, match="changed: images/s0n1"):
        train(data, out=tmp_path / "run", steps=8, **TINY)


def test_a_run_goes_on_with_the_images_that_it_held_out(data, tmp_path):
    """As if another release had held out another image."""
    with pytest.raises(KeyboardInterrupt):
        train(data, out=tmp_path / "run", steps=8, sink=stop_at(3), **TINY)
    record = DataRecord.load(tmp_path / "run" / "data.json")
    other = next(name for name, split in record.splits.items() if split == "train")
    record.replace(splits=dict.fromkeys(record.splits, "train") | {other: "val"}).save(tmp_path / "run" / "data.json")
    maskwright.resume(tmp_path / "run")
    assert (tmp_path / "run" / "scores.csv").read_text().splitlines()[1].startswith(other)


def test_nothing_is_overwritten_unasked_and_other_files_never(data, tmp_path):
    run = tmp_path / "run"
    train(data, out=run, steps=1, model="tiny")
    (run / "notes.txt").write_text("mine")
    with pytest.raises(MaskwrightError, match="--overwrite"):
        train(data, out=run, steps=1, model="tiny")
    with pytest.raises(MaskwrightError, match="timm has no encoder"):
        train(data, out=run, steps=1, model="unet:nothing", set={"model.pretrained": False}, overwrite=True)
    assert (run / "scores.json").exists()
    assert train(data, out=run, steps=2, overwrite=True, **TINY).steps == 2
    assert (run / "notes.txt").read_text() == "mine"
    assert not ((run / "scores.json").exists())
    (tmp_path / "project" / "model").mkdir(parents=True)
    with pytest.raises(MaskwrightError, match="is not a run"):
        train(data, out=tmp_path / "project", steps=1, overwrite=True, **TINY)


def test_a_time_budget_becomes_stored_steps(data, tmp_path):
    result = train(data, out=tmp_path / "run", time="4s", **TINY)
    plan = Plan.load(tmp_path / "run" / "plan.json")
    assert plan.seconds == 4
    assert plan.steps == logged(tmp_path / "run")[-1]["step"]
    assert result.steps == plan.steps


def test_a_dry_run_writes_nothing_and_names_its_own_budget(data, tmp_path, capsys):
    assert train(data, out=tmp_path / "run", dry_run=True, **TINY).plan.seconds == 120
    assert "chosen for this much data" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_after_a_refit_only_the_model_before_it_is_called_held_out(data, tmp_path):
    run = tmp_path / "run"
    scores = train(data, out=run, model="tiny", steps=30).scores
    assert scores.held_out is True
    assert scores.split == "val"
    assert scores.images == 1
    assert maskwright.evaluate(run) == scores
    assert not same(weights(run), load_file(run / "model-before-refit" / "model.safetensors"))
    assert maskwright.evaluate(run, data, split="val").held_out is False


def test_folds_score_every_image_once_by_a_model_that_never_saw_it(data, tmp_path, monkeypatch):
    seen, train_loop = [], Loop.train

    def watch(loop, logger):
        seen.append({sample.name for sample in loop.feeds.samples(loop.plan.stages[-1])})
        train_loop(loop, logger)

    monkeypatch.setattr(Loop, "train", watch)
    scores = train(data, out=tmp_path / "run", model="tiny", steps=5, folds=3).scores
    assert len(scores.folds) == 3
    assert f"mIoU {100 * min(scores.folds):.1f} to {100 * max(scores.folds):.1f} by fold" in scores.text.summary
    assert scores.held_out is True
    assert np.sum(scores.confusion) == 6 * 40 * 48
    assert sorted(name for fold in seen[1:] for name in seen[0] - fold) == sorted(seen[0])


def test_evaluate_scores_by_the_folds_models_until_the_labels_change(data, tmp_path):
    result = train(data, out=tmp_path / "run", model="tiny", steps=5, folds=3)
    again = maskwright.evaluate(result)
    assert (again.held_out, again.confusion, again.folds) == (True, result.scores.confusion, result.scores.folds)

    save(min((data / "masks").iterdir()), blobs(99)[1])
    assert maskwright.evaluate(result).held_out is False


def test_folds_know_the_images_of_the_starting_model_when_they_are_saved_again(tmp_path):
    for seed in range(4):
        image, labels = blobs(seed, (96, 96))
        for name, level in (("old", 1), ("again", 9)):
            save(tmp_path / name / "images" / f"{'abcd'[seed]}.png", image, compress_level=level)
            save(tmp_path / name / "masks" / f"{'abcd'[seed]}.png", labels)
    first = train(tmp_path / "old", out=tmp_path / "first", steps=3, **TINY)
    assert train(tmp_path / "again", out=tmp_path / "second", init=first, steps=3, folds=2).scores.held_out is False


def test_folds_say_that_model_made_labels_flatter(trained, tmp_path):
    images = blob_set(tmp_path / "new", 4, seed=7) / "images"
    maskwright.predict(trained[1], images, out=tmp_path / "out", format="coco")
    labels = tmp_path / "out" / "coco" / "annotations.json"
    scores = train(images, masks=labels, out=tmp_path / "run", model="tiny", steps=3, folds=2).scores
    assert "model-made" in scores.leak


def test_a_second_run_encodes_nothing_again(data, tmp_path, monkeypatch):
    from maskwright.training.feature_cache import FeatureStore

    options = {"model": "dinov2-small", "steps": 4, "score": False, "set": {"model.blocks": 3}}
    train(data, out=tmp_path / "a", **options)
    monkeypatch.delattr(FeatureStore, "encode")
    train(data, out=tmp_path / "b", **options)
    assert same(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_clearly_better_earlier_weights_are_kept(tmp_path):
    blob_set(tmp_path / "data" / "train", 4)
    blob_set(tmp_path / "data" / "val", 8, seed=1)
    plan = train(tmp_path / "data", steps=40, dry_run=True, **TINY).plan
    ruin = plan.stages[0].replace(name="ruin", steps=2, rate=1.0, weight_decay=1.0, optimizer="adamw")
    plan.replace(stages=(*plan.stages, ruin), validation_tiles=8).save(tmp_path / "p.json")
    scores = train(tmp_path / "data", out=tmp_path / "run", plan=tmp_path / "p.json").scores
    watched = [line["val_miou"] for line in logged(tmp_path / "run") if "val_miou" in line]
    assert scores.miou == pytest.approx(watched[0], abs=0.01)
    assert scores.miou > watched[-1] + 0.02


def test_batchnorm_after_pooling_never_gets_one_sample(tmp_path):
    options = {"model": "deeplabv3:test_resnet", "steps": 2, "score": False}
    untrained = {"model.pretrained": False}
    assert train(blob_set(tmp_path / "one", 1), out=tmp_path / "a", set=untrained, **options).steps == 2
    assert (
        train(
            blob_set(tmp_path / "five", 5), out=tmp_path / "b", set=untrained | {"stages.whole.batch": 2}, **options
        ).steps
        == 2
    )
    with pytest.raises(MaskwrightError, match="batch=2"):
        train(tmp_path / "five", out=tmp_path / "c", set=untrained | {"stages.whole.batch": 1}, **options)
    assert not (tmp_path / "c").exists()


def test_images_of_any_size_train_and_are_scored_whole(tmp_path):
    sizes = [(33, 47), (7, 5), (1, 1)]
    for seed, size in enumerate(sizes):
        for kind, array in zip(("images", "masks"), blobs(seed, size), strict=True):
            save(tmp_path / "data" / kind / f"{seed}.png", array)
    for model in ("tiny", "dinov2-small"):
        train(tmp_path / "data", out=tmp_path / model, model=model, steps=4, score=False)
        assert np.sum(maskwright.evaluate(tmp_path / model, tmp_path / "data").confusion) == 33 * 47 + 35 + 1


def test_a_users_own_module_loss_and_sink(data, tmp_path):
    steps, targets = [], []

    def loss(logits, target):
        targets.append(target.dtype)
        return kit.focal_loss(logits, target, ignore_index=-1)

    torch.manual_seed(0)
    options = {"loss": loss, "sink": lambda step, _: steps.append(step), "set": {"stages.whole.rate": 0.1}}
    result = train(data, out=tmp_path / "run", model=nn.Conv2d(3, 3, 1), steps=40, **options)
    assert result.scores.miou > 0.9
    assert steps[-1] == 40
    assert targets == [torch.int64] * 40
    assert maskwright.load(result, module=nn.Conv2d(3, 3, 1)).predict(blobs(0)[0]).shape == (40, 48)
    with pytest.raises(MaskwrightError, match="module="):
        maskwright.load(result)


def test_a_loss_that_is_not_finite_stops_with_advice(data, tmp_path):
    with pytest.raises(MaskwrightError, match=r"not finite.*lower learning rate"):
        train(data, out=tmp_path / "run", steps=3, loss=lambda logits, _: logits.sum() * torch.nan, **TINY)
    assert not (tmp_path / "run" / "model").exists()


def test_a_borrowed_plan_does_not_train_on_the_datas_own_validation(data, trained, tmp_path):
    plan = train(data, steps=20, dry_run=True, **TINY).plan
    plan.save(tmp_path / "p.json")
    assert plan.stages[-1].refit is True
    assert train(trained[0], plan=tmp_path / "p.json", dry_run=True).plan.stages[-1].refit is False


def test_the_plan_is_made_around_changes_to_the_model(data):
    plan = train(
        data, steps=20, model="dinov2-small", set={"model.detail": "[]", "model.scale": 0.5}, dry_run=True
    ).plan
    assert {stage.kind for stage in plan.stages} == {"head"}
    assert plan.model.tile == 672


def test_setting_the_teacher_to_null_does_not_make_a_run_a_distillation(data, tmp_path):
    result = train(data, out=tmp_path / "run", model="tiny", steps=2, set={"teacher": "null"})
    assert "maskwright train" in (result.run / "report.html").read_text()
