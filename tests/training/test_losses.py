import numpy as np
import pytest
import torch
from torch import nn

from maskwright import kit
from maskwright.schema.plan import Stage
from maskwright.training.losses import Targets, default_objective, distillation_loss, with_distillation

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
