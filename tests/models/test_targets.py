"""What every target must do, and the losses of each against the kit's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskwright import kit
from maskwright.models.targets import ClassTarget, InstanceTarget, MultiLabelTarget, Truth, distance_loss
from maskwright.schema.classes import IGNORE, Class, Classes
from maskwright.schema.plan import Stage
from maskwright.support.arrays import checked
from maskwright.training.step import make_objective

CLASSES = Classes(
    items=tuple(
        Class(name=name, value=at, color="#808080") for at, name in enumerate(["background", "cell", "debris"])
    ),
    table={0: 0, 1: 1, 2: 2},
)
STAGE = Stage(name="s", kind="whole", steps=1, batch=1, rate=1e-3)
COMBINATIONS = ((), (0, 2), (1,), (2,), (0, 1, 2))
OVERLAPPING = MultiLabelTarget(CLASSES.replace(combinations=COMBINATIONS))
TARGETS = [ClassTarget(CLASSES), InstanceTarget(CLASSES), OVERLAPPING]


def multi_hot(labels):
    """[batch, classes, ...], and 0 for no label."""
    rows = [[index in members for index in range(3)] for members in (*COMBINATIONS, ())]
    return torch.tensor(rows)[labels.long()].movedim(-1, 1).float()


@pytest.mark.parametrize("shape", [(8, 12), (3, 8, 12)])
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: type(target).__name__)
def test_outputs_that_minimise_the_loss_decode_to_the_labels(target, shape):
    instances = np.zeros(shape, np.int32)
    instances[..., 1:7, 1:6], instances[..., 1:7, 6:11] = 1, 2
    labels = instances.astype(np.int16)
    extra = target.extra_map(lambda: instances, (1, 1, 1) if len(shape) == 3 else None)
    truth = Truth(torch.tensor(labels)[None], extra=torch.tensor(extra)[None] if target.has_extra_map else None)

    loss = make_objective(target, STAGE, np.ones(len(CLASSES)), torch.device("cpu")).loss
    batch = torch.zeros(1, target.channels, *shape, requires_grad=True)
    for step in range(60):
        (gradient,) = torch.autograd.grad(loss(batch, truth), batch)
        batch = batch - 0.9**step * gradient.sign()
    outputs = batch.detach()[0]

    logits = target.class_logits(outputs)
    mask, probabilities = checked(target.decode(logits)), target.probabilities(logits)
    matrix = target.confusion_matrix()
    matrix.update(mask, labels)
    assert matrix.compute().miou == 1
    np.testing.assert_array_equal(target.decode_at(probabilities, 0.9), mask)
    assert target.confidence(probabilities, mask).min() > 0.99
    if target.has_instances:
        np.testing.assert_allclose(target.distances(outputs).astype(int), extra, atol=1)
    else:
        assert target.distances(outputs) is None


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: type(target).__name__)
def test_outputs_that_are_not_finite_are_refused(target):
    with pytest.raises(FloatingPointError):
        checked(target.decode(torch.full((len(CLASSES), 9, 9), torch.nan)))


def test_the_distillation_loss_is_cross_entropy_where_the_teacher_has_answered():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(-1, 3, (2, 4, 4))
    answer = 255 * nn.functional.one_hot(labels + 1, 4)[..., 1:].permute(0, 3, 1, 2)
    doubled = logits.repeat_interleave(2, 2).repeat_interleave(2, 3)
    found = ClassTarget(CLASSES).distillation_loss(doubled, answer)
    torch.testing.assert_close(found, kit.cross_entropy(logits, labels, ignore_index=IGNORE))


@given(st.integers(0, 99), st.booleans(), st.sampled_from([0.0, 2.0]), st.sampled_from([0, 0.3, 1]))
def test_the_joint_loss_is_the_sum_of_the_kits_two(seed, is_weighted, dice, unlabelled):
    torch.manual_seed(seed)
    logits = torch.randn(2, 4, 5, 3).to(memory_format=torch.channels_last).requires_grad_()
    labels = torch.randint(3, (2, 5, 3)).masked_fill(torch.rand(2, 5, 3) < unlabelled, -1).short()
    weights = torch.rand(4) + 0.1 if is_weighted else None
    found = ClassTarget(CLASSES).class_loss(logits, labels, weights, dice)
    expected = kit.cross_entropy(logits, labels, ignore_index=-1, weight=weights)
    expected = expected + dice * kit.dice_loss(logits, labels, ignore_index=-1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("spread", [0, 1, 40])
def test_the_distance_loss_and_its_gradient_are_those_of_torchs_cross_entropy(spread):
    torch.manual_seed(0)
    logits = (spread * torch.randn(2, 9, 9)).requires_grad_()
    distances, labels = torch.randint(-100, 300, (2, 9, 9)).clamp(0, 255).byte(), torch.randint(-1, 2, (2, 9, 9))
    truth, weights = distances / 255, torch.where(distances > 0, 1, 0.1) * (labels >= 0)
    entropy = F.binary_cross_entropy(truth, truth, weights, reduction="sum")
    expected = (F.binary_cross_entropy_with_logits(logits, truth, weights, reduction="sum") - entropy) / weights.sum()
    found = distance_loss(logits, distances, labels.short())
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in (found, expected)))


def test_a_class_that_lies_in_no_object_teaches_no_distance():
    outputs = torch.full((1, 4, 1, 3), 0.5, requires_grad=True)
    truth = Truth(torch.tensor([[[0, 1, 1]]]).short(), extra=torch.tensor([[[0, 255, 0]]], dtype=torch.uint8))
    InstanceTarget(CLASSES).extra_loss(outputs, truth).backward()
    assert outputs.grad[0, -1, 0].sign().tolist() == [1, -1, 0]


@given(st.integers(0, 99), st.sampled_from([0.0, 2.0]))
def test_the_multi_label_loss_is_smps_cross_entropy_and_dice(seed, dice):
    from segmentation_models_pytorch import losses

    torch.manual_seed(seed)
    logits, labels = torch.randn(2, 3, 9, 7).requires_grad_(), torch.randint(-1, 5, (2, 9, 7)).short()
    truth = OVERLAPPING.for_own_loss(labels)
    assert truth.equal(multi_hot(labels).masked_fill(labels[:, None] < 0, -1).long())
    expected = F.binary_cross_entropy_with_logits(logits[truth >= 0], truth[truth >= 0].float())
    expected = expected + dice * losses.DiceLoss("multilabel", ignore_index=-1)(logits, truth)
    found = OVERLAPPING.class_loss(logits, labels, None, dice)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in (found, expected)))


def test_a_pixel_of_several_classes_weighs_as_its_rarest():
    weights, labels = torch.tensor([2.0, 30, 400, 5000]), torch.tensor([[-1, 0, 1, 2]])
    assert OVERLAPPING.labelled_weight(labels, weights) == 5000 + 400 + 30


def test_a_multi_label_teacher_that_sees_nothing_is_told_from_one_that_has_not_answered():
    logits, probabilities = torch.randn(1, 3, 4, 4), (torch.rand(3, 4, 4) > 0.7).float()
    answer = 255 * OVERLAPPING.soft_labels(probabilities)[None]
    answer[..., 2:] = 0
    found = OVERLAPPING.distillation_loss(logits.repeat_interleave(2, 2).repeat_interleave(2, 3), answer.byte())
    torch.testing.assert_close(found, F.binary_cross_entropy_with_logits(logits[0, ..., :2], probabilities[..., :2]))


def test_a_multi_label_pseudo_label_is_the_likeliest_combination():
    logits = 3 * torch.randn(2, 3, 5, 5)
    each = [multi_hot(torch.full((2, 5, 5), index)) for index in range(len(COMBINATIONS))]
    chances = torch.stack([torch.where(one > 0, logits.sigmoid(), 1 - logits.sigmoid()).prod(1) for one in each])
    torch.testing.assert_close(OVERLAPPING.pseudo_labels(logits), tuple(chances.max(0)))


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_each_overlapping_class_has_its_own_threshold_on_the_calibrated_probability(kind):
    target = MultiLabelTarget(OVERLAPPING.classes, 2.0, (0.2, 0.5, 0.8))
    logits = 4 * np.random.default_rng(0).normal(size=(3, 6, 6)).astype("f")
    expected = 1 / (1 + np.exp(-logits / 2)) >= np.reshape(target.thresholds, (3, 1, 1))
    np.testing.assert_array_equal(checked(target.decode(kind(logits))), expected)
