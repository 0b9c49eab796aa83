"""Targets [batch, classes, ...] of 0 and 1, against torch, torchmetrics, smp and MONAI."""

import copy

import pytest
import torch
import torch.nn.functional as F
from monai import losses as monai
from segmentation_models_pytorch import losses as smp
from segmentation_models_pytorch.losses.lovasz import _lovasz_softmax_flat
from torch import nn
from torch.testing import assert_close
from torchmetrics.functional import classification as reference

from maskwright import kit

RANDOM = torch.Generator().manual_seed(0)
IMAGES = torch.randn(4, 3, 9, 8, generator=RANDOM)
LOGITS = 2 * IMAGES
FULL = (IMAGES + torch.randn(IMAGES.shape, generator=RANDOM) > 0.4).long()
TARGET = FULL.masked_fill(torch.rand(FULL.shape, generator=RANDOM) < 0.2, 255)
LOSSES = (kit.cross_entropy, kit.focal_loss, kit.dice_loss, kit.lovasz_loss)


def identity():
    model = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(model.weight)
    return model


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_losses_equal_the_references_with_ignored_entries(dtype):
    target, valid = TARGET.to(dtype), TARGET != 255
    assert_close(
        kit.cross_entropy(LOGITS, target), F.binary_cross_entropy_with_logits(LOGITS[valid], FULL[valid].float())
    )
    assert_close(kit.focal_loss(LOGITS, target), smp.FocalLoss("binary", ignore_index=255)(LOGITS, TARGET))
    assert_close(kit.dice_loss(LOGITS, target), smp.DiceLoss("multilabel", ignore_index=255)(LOGITS, TARGET))
    pairs = torch.stack([-LOGITS, LOGITS], -1).sigmoid()
    by_class = [_lovasz_softmax_flat(pairs[:, at][valid[:, at]], FULL[:, at][valid[:, at]], [1]) for at in range(3)]
    assert_close(kit.lovasz_loss(LOGITS, target), sum(by_class) / 3)


def test_losses_of_boolean_volumes_equal_monais():
    logits, target = LOGITS.view(4, 3, 3, 3, 8), FULL.view(4, 3, 3, 3, 8)
    dice = monai.DiceLoss(sigmoid=True, batch=True, smooth_nr=0, smooth_dr=0)
    assert_close(kit.dice_loss(logits, target.bool()), dice(logits, target))
    assert_close(kit.focal_loss(logits, target.bool()), monai.FocalLoss()(logits, target))
    only_first = kit.cross_entropy(logits, target, weight=torch.tensor([2.0, 0, 0]))
    assert_close(only_first, F.binary_cross_entropy_with_logits(logits[:, 0], target[:, 0].float()))


@pytest.mark.parametrize("loss", LOSSES)
def test_ignored_entries_get_no_gradient_and_other_values_are_refused(loss):
    logits = LOGITS.masked_fill(TARGET == 255, torch.nan).requires_grad_()
    loss(logits, TARGET).backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[TARGET == 255].any()
    assert loss(LOGITS, torch.full_like(TARGET, 255)) == 0
    with pytest.raises(ValueError, match="must hold 0, 1"):
        loss(LOGITS, 2 * FULL)


@pytest.mark.parametrize("form", [torch.Tensor.long, torch.Tensor.float, lambda x: x.float().numpy()])
def test_scores_equal_torchmetrics(form):
    matrix, restored = (kit.ConfusionMatrix(3, 255, multi_label=True) for _ in range(2))
    for part in (slice(1), slice(1, None)):
        matrix.update(form(LOGITS[part] > 0), form(TARGET[part]))
    restored.load_state_dict(matrix.state_dict())
    ours, given = restored.compute(), {"preds": LOGITS > 0, "target": TARGET, "num_labels": 3, "ignore_index": 255}
    assert torch.equal(ours.counts, reference.multilabel_confusion_matrix(**given))
    for name, theirs in {
        "iou": "jaccard_index",
        "dice": "f1_score",
        "precision": "precision",
        "recall": "recall",
    }.items():
        score = getattr(reference, f"multilabel_{theirs}")
        assert getattr(ours, name) == pytest.approx(score(**given, average="none").tolist())
        assert getattr(ours, "miou" if name == "iou" else f"mean_{name}") == pytest.approx(score(**given).item())
    assert ours.accuracy == pytest.approx(reference.multilabel_accuracy(**given, average="micro").item())
    assert ours.ciou == pytest.approx(reference.multilabel_jaccard_index(**given, average="micro").item())


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_each_images_own_iou_equals_torchmetrics(average):
    metric = kit.PerImageIoU(3, 255, average=average, multi_label=True)
    metric.update(LOGITS > 0, TARGET)
    pairs = zip(LOGITS[:, None] > 0, TARGET[:, None], strict=True)
    theirs = [reference.multilabel_jaccard_index(*pair, 3, average=average, ignore_index=255) for pair in pairs]
    assert metric.compute() == pytest.approx(sum(theirs).item() / 4)


@pytest.mark.parametrize("kind", [kit.ConfusionMatrix, kit.PerImageIoU])
def test_a_metric_of_the_wrong_kind_raises(kind):
    for masks in (FULL, FULL.movedim(1, -1), FULL[0].bool()):
        unsaid, volumes = kind(3), kind(3, multi_label=False)
        for metric in (unsaid, volumes):
            metric.update(masks, masks)
        assert volumes.compute()
        with pytest.raises(ValueError, match="multi_label=True"):
            unsaid.compute()
    with pytest.raises(ValueError, match="For class ids"):
        kind(3, multi_label=True).update(FULL[:, 0], FULL[:, 0])
    with pytest.raises(ValueError, match="fractions"):
        kind(3, multi_label=True).update(LOGITS, FULL)
    steps = kit.Steps(identity(), kit.dice_loss)
    with pytest.raises(ValueError, match="multi_label=True"):
        steps.validate((IMAGES, FULL), metric=kind(3))
    with pytest.raises(ValueError, match="multi_label=False"):
        steps.validate((IMAGES, FULL[:, 0]), metric=kind(3, multi_label=True))


def test_stored_counts_of_the_other_kind_are_refused_even_at_the_same_size():
    with pytest.raises(ValueError, match="that overlap"):
        kit.ConfusionMatrix(5, multi_label=True).load_state_dict(kit.ConfusionMatrix(5).state_dict())


def test_masks_of_0_and_255_get_a_warning():
    matrix = kit.ConfusionMatrix(3, 255, multi_label=True)
    matrix.update(FULL, 255 * FULL)
    with pytest.warns(UserWarning, match="mask == 255"):
        matrix.compute()


@pytest.mark.parametrize(
    "loss", [kit.focal_loss, nn.BCEWithLogitsLoss(), smp.DiceLoss("multilabel"), monai.DiceCELoss(sigmoid=True)]
)
def test_the_loss_tells_steps_that_targets_are_multi_label_and_a_resumed_one_remembers(loss):
    steps, resumed = kit.Steps(identity(), loss), kit.Steps(identity(), loss)
    assert torch.equal(steps.validate((IMAGES, FULL.float())).prediction, (IMAGES > 0).long())
    resumed.load_state_dict(steps.state_dict())
    assert torch.equal(resumed.predict(IMAGES).prediction, (IMAGES > 0).long())


def test_one_hot_targets_keep_their_class_ids_and_an_unknown_loss_is_asked_about():
    batch = IMAGES, F.one_hot(IMAGES.argmax(1)).movedim(-1, 1).float()
    for steps in (kit.Steps(identity(), nn.CrossEntropyLoss()), kit.Steps(identity(), F.mse_loss, multi_label=False)):
        assert torch.equal(steps.validate(batch).prediction, IMAGES.argmax(1))
    with pytest.raises(ValueError, match="multi_label=True if classes may overlap"):
        _ = kit.Steps(identity(), F.mse_loss).validate(batch).prediction
    with pytest.raises(ValueError, match="For class ids"):
        kit.Steps(identity(), kit.dice_loss, multi_label=True).validate((IMAGES, IMAGES.argmax(1)))


def test_a_final_sigmoid_changes_no_loss_or_mask():
    model = nn.Sequential(identity(), nn.Sigmoid())
    result = kit.Steps(model, kit.cross_entropy).validate((IMAGES, TARGET))
    assert_close(result.loss, kit.cross_entropy(IMAGES, TARGET))
    assert torch.equal(result.prediction, (IMAGES > 0).long())
    for network in (model, identity()):
        options = {"tile": 6, "overlap": 2, "multiple": 1, "multi_label": True}
        assert torch.equal(kit.predict_tiled(network, IMAGES[0], **options), result.prediction[0])
        assert_close(kit.predict_tiled(network, IMAGES[0], probabilities=True, **options), IMAGES[0].sigmoid())


def test_micro_batches_give_the_gradient_of_one_batch():
    model, target = identity(), TARGET.clone()
    twin, target[0, :2] = copy.deepcopy(model), 255
    kit.cross_entropy(twin(IMAGES), target).backward()
    steps = kit.Steps(model, kit.cross_entropy, torch.optim.SGD(model.parameters(), 0.1))
    steps.train((IMAGES[:1], target[:1]), (IMAGES[1:], target[1:]))
    assert_close(model.weight.grad, twin.weight.grad)


def test_a_step_with_metrics_never_waits_for_the_device(pretend):
    device = pretend("cuda")
    model, matrix = identity().to("cuda"), kit.ConfusionMatrix(3, multi_label=True)
    loss = kit.WeightedLoss(**{one.__name__: (one, 1.0) for one in LOSSES})
    steps = kit.Steps(model, loss, torch.optim.SGD(model.parameters(), 0.1), ignore_index=255)
    batch = kit.to_device((IMAGES, TARGET.float()), "cuda")
    with device.waiting(allowed=False):
        steps.train(batch, metric=[matrix, kit.PerImageIoU(3, multi_label=True)])
    assert torch.equal(matrix.counts, reference.multilabel_confusion_matrix(IMAGES > 0, TARGET, 3, ignore_index=255))
