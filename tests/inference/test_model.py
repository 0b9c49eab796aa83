"""Averaging over flips, batches of tiles, and the module behind a model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs

import maskwright
from maskwright import MaskwrightError
from maskwright.inference.predictor import Predictor
from maskwright.models.segmenter import load_segmenter


def test_flips_average_out_a_bias_and_are_refused_for_a_model_that_knows_left_from_right(config):
    def leaning(pixels):
        return (
            torch.tensor(pixels).permute(2, 0, 1)
            + torch.linspace(-99, 99, pixels.shape[1]) * torch.eye(3)[0, :, None, None]
        )

    pixels = np.random.default_rng(0).random((8, 9, 3), np.float32)
    (part,) = Predictor(config.replace(turn=True), leaning, tta=True).blend(lambda _: pixels, (8, 9))
    np.testing.assert_array_equal(part.indices, pixels.argmax(2))
    with pytest.raises(MaskwrightError, match="without flips"):
        Predictor(config.replace(mirror=False, turn=False), leaning, tta=True)


@pytest.mark.parametrize("tta", [False, True])
def test_small_tiles_in_batches_give_what_they_give_alone(trained, tta):
    model = load_segmenter(trained[1])
    model.respecify(model.config.model.replace(tile=32, overlap=8))
    alone = Predictor.of(model, torch.device("cpu"), "fp32", tta=tta)
    batches = []

    def forward(pixels):
        batches.append(len(pixels))
        return alone.forward(pixels)

    pixels = blobs(0, (70, 100))[0]
    results = [
        [part.probabilities() for part in predictor.blend(lambda window: pixels[window.slices], (70, 100))]
        for predictor in (alone, Predictor(model.config, forward, tta=tta, batch_pixels=5 * 32 * 32))
    ]
    assert max(batches) == 5
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_tiles_of_a_volume_in_batches_give_what_they_give_alone():
    model = load_segmenter(Path(__file__).parents[1] / "promises" / "format2" / "volumes")
    spec = model.config.model
    model.respecify(spec.replace(tile=16, overlap=4, volume=spec.volume.replace(depth=8)))
    alone = Predictor.of(model, torch.device("cpu"), "fp32")
    batched = Predictor(model.config, alone.forward, batch_pixels=3 * 8 * 16 * 16)
    voxels = np.random.default_rng(0).normal(size=(14, 16, 28, model.config.channels)).astype(np.float32)
    assert batched.batch_size(batched.axes(voxels.shape[:3])) == 3
    results = [[part.probabilities() for part in predictor.blend_array(voxels)] for predictor in (alone, batched)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_change_to_the_module_of_a_loaded_model_shows_in_its_masks(trained):
    model, image = maskwright.load(trained[1]), blobs(0)[0]
    assert len(np.unique(model.predict(image))) == 3
    with torch.no_grad():
        model.module.detail.stem[0].weight.zero_()
    assert np.array_equal(model.predict(image), model.predict(image[::-1]))
