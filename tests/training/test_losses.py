import numpy as np
import pytest
import torch

from maskwright.models.targets import Truth, target_of
from maskwright.schema.plan import Stage
from maskwright.training.step import _sampled, make_objective

STAGE = Stage(name="s", kind="whole", steps=1, batch=1, rate=1e-3)
TRUTH = Truth(torch.tensor([[[0, 1], [1, -1]]], dtype=torch.int16))


def test_a_batch_weighs_its_labelled_pixels_their_class_weights_or_with_a_teacher_its_crops(config):
    def weight(stage, truth=TRUTH, **options):
        return make_objective(target_of(config), stage, np.array([3, 1, 0]), torch.device("cpu"), **options).weigh(
            truth
        )

    assert weight(STAGE) == 3
    assert weight(STAGE.replace(balance=1)).item() == pytest.approx(4 / 3 + 4 + 4)
    assert weight(STAGE.replace(balance=1), custom=torch.nn.CrossEntropyLoss()) == 3
    assert weight(STAGE, TRUTH._replace(teacher=torch.zeros(1, 3, 1, 1))) == 1


@pytest.mark.parametrize("side", [160, 240, 271, 320])
def test_labels_on_a_coarser_grid_are_not_shifted(side):
    centres = torch.arange(side) + 0.5
    found, wanted = _sampled(centres[None], [80])[0], (torch.arange(80) + 0.5) * side / 80
    assert (found - wanted).abs().max() <= 0.5 + 1e-4
    assert (found - wanted).mean().abs() < 0.02
