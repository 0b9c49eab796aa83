"""Models that end in a sigmoid."""

import pytest
import torch
from torch import nn

from maskwright import kit

IMAGES = torch.linspace(-3, 3, 2 * 8 * 8).view(2, 1, 8, 8)
MASKS = (IMAGES > 0).float()


def plain():
    layer = nn.Conv2d(1, 1, 1)
    nn.init.ones_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class WithSigmoidInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = plain()

    def forward(self, images):
        return self.layer(images).sigmoid()


@pytest.mark.parametrize(
    ("model", "loss", "options"),
    [
        (WithSigmoidInForward(), nn.BCELoss(), {}),
        (WithSigmoidInForward(), nn.functional.binary_cross_entropy, {}),
        (WithSigmoidInForward(), nn.MSELoss(), {"from_logits": False}),
        (nn.Sequential(plain(), nn.Sequential(nn.Sigmoid())), nn.MSELoss(), {}),
        (plain(), nn.BCEWithLogitsLoss(), {}),
        (plain(), nn.MSELoss(), {}),
    ],
)
def test_the_prediction_is_right_for_probabilities_and_for_logits(model, loss, options):
    steps, matrix = kit.Steps(model, loss, torch.optim.SGD(model.parameters(), 0), **options), kit.ConfusionMatrix(2)
    for result in steps.train((IMAGES, MASKS)), steps.validate((IMAGES, MASKS), metric=matrix), steps.predict(IMAGES):
        assert result.prediction.equal(MASKS[:, 0].long())
    assert matrix.compute().miou == 1


def test_outputs_that_could_be_either_are_a_question():
    steps = kit.Steps(WithSigmoidInForward(), nn.MSELoss())
    result = steps.validate((IMAGES, MASKS))
    with pytest.raises(ValueError, match="from_logits=False"):
        _ = result.prediction
    with pytest.raises(ValueError, match="from_logits=False"):
        kit.predict_tiled(WithSigmoidInForward(), IMAGES[0])


def test_the_kits_losses_get_logits_from_a_model_that_gives_probabilities():
    expected = kit.Steps(plain(), kit.dice_loss).validate((IMAGES, MASKS)).loss
    found = kit.Steps(WithSigmoidInForward(), kit.dice_loss, from_logits=False).validate((IMAGES, MASKS)).loss
    assert found == pytest.approx(expected.item(), abs=1e-5)


def test_tiles_of_probabilities_give_what_their_logits_give():
    image, options = IMAGES.view(1, 16, 8), {"tile": 8, "overlap": 2, "multiple": 1, "probabilities": True}
    found = kit.predict_tiled(WithSigmoidInForward(), image, from_logits=False, **options)
    torch.testing.assert_close(found, kit.predict_tiled(plain(), image, **options))
    torch.testing.assert_close(found[1], image[0].sigmoid())
