"""Averaging over flips."""

import numpy as np
import pytest
import torch

from maskwright import MaskwrightError
from maskwright.prediction.model import Predictor


def test_flips_average_out_a_bias_and_are_refused_for_a_model_that_knows_left_from_right(card):
    def leaning(pixels):
        return (
            torch.tensor(pixels).permute(2, 0, 1)
            + torch.linspace(-99, 99, pixels.shape[1]) * torch.eye(3)[0, :, None, None]
        )

    pixels = np.random.default_rng(0).random((8, 9, 3), np.float32)
    (part,) = Predictor(card.replace(turn=True), leaning, tta=True).blend(lambda _: pixels, (8, 9))
    np.testing.assert_array_equal(part.indices(), pixels.argmax(2))
    with pytest.raises(MaskwrightError, match="without flips"):
        Predictor(card.replace(mirror=False, turn=False), leaning, tta=True)
