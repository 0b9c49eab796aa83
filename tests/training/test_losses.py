import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskwright import kit
from maskwright.schema.plan import Stage
from maskwright.training.losses import (
    Targets,
    cross_entropy_and_dice,
    default_objective,
    distillation_loss,
    with_distillation,
)

STAGE = Stage(name="s", kind="whole", steps=1, batch=1, rate=1e-3)
TARGETS = Targets(torch.tensor([[[0, 1], [1, -1]]], dtype=torch.int16))


def test_the_distillation_loss_is_cross_entropy_where_the_teacher_has_answered():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(-1, 3, (2, 4, 4))
    answer = 255 * nn.functional.one_hot(labels + 1, 4)[..., 1:].permute(0, 3, 1, 2)
    doubled = logits.repeat_interleave(2, 2).repeat_interleave(2, 3)
    torch.testing.assert_close(distillation_loss(doubled, answer), kit.cross_entropy(logits, labels, ignore_index=-1))


def test_a_batch_weighs_its_labelled_pixels_their_class_weights_or_with_a_teacher_its_crops():
    class_pixels, device = np.array([3, 1]), torch.device("cpu")
    plain = default_objective(STAGE, class_pixels, device)
    balanced = default_objective(STAGE.replace(balance=1), class_pixels, device)
    assert plain.weigh(TARGETS) == 3
    assert balanced.weigh(TARGETS).item() == pytest.approx(4 / 3 + 4 + 4)
    assert with_distillation(plain, teacher_weight=1.0).weigh(TARGETS) == 1


@given(st.integers(0, 99), st.booleans(), st.sampled_from([0.0, 2.0]), st.sampled_from([0, 0.3, 1]))
def test_the_joint_loss_is_the_sum_of_the_kits_two(seed, is_weighted, dice, unlabelled):
    torch.manual_seed(seed)
    logits = torch.randn(2, 4, 5, 3).to(memory_format=torch.channels_last).requires_grad_()
    labels = torch.randint(3, (2, 5, 3)).masked_fill(torch.rand(2, 5, 3) < unlabelled, -1).short()
    weights = torch.rand(4) + 0.1 if is_weighted else None
    found = cross_entropy_and_dice(logits, labels, weights, dice)
    expected = kit.cross_entropy(logits, labels, ignore_index=-1, weight=weights)
    expected = expected + dice * kit.dice_loss(logits, labels, ignore_index=-1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))
