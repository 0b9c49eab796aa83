import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskwright.inference import tiler
from maskwright.schema.window import blocks


def pointwise(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)


def tiled(pixels, forward, tile, overlap):
    found, visits = np.zeros((2, *pixels.shape[:2]), int)
    for window, strip in tiler.predict_strips(lambda w: pixels[w.slices], forward, pixels.shape[:2], 3, tile, overlap):
        found[window.slices] = strip
        visits[window.slices] += 1
    assert (visits == 1).all()
    return found


def image(height, width):
    return np.random.default_rng(0).random((height, width, 3), np.float32)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(16, 40), st.sampled_from([0, 1, 8, 15]))
def test_a_pointwise_model_gives_the_same_tiled_as_whole(height, width, tile, overlap):
    pixels = image(height, width)
    np.testing.assert_array_equal(tiled(pixels, pointwise, tile, overlap), pixels.argmax(2))


def test_blending_hides_seams_and_panels_change_nothing(monkeypatch):
    def blurred(pixels):
        return F.avg_pool2d(pointwise(pixels), 5, 1, 2)

    pixels = image(130, 397)
    whole, blended = tiled(pixels, blurred, 512, 0), tiled(pixels, blurred, 64, 16)
    assert (blended != whole).mean() < 0.002 < 0.02 < (tiled(pixels, blurred, 64, 0) != whole).mean()
    monkeypatch.setattr(tiler, "_BUFFER_VALUES", 1)
    np.testing.assert_array_equal(tiled(pixels, blurred, 64, 16), blended)


def test_an_overlap_of_a_whole_tile_and_non_finite_output_are_refused():
    with pytest.raises(ValueError, match="overlap"):
        tiled(image(99, 99), pointwise, 64, 64)
    with pytest.raises(FloatingPointError):
        tiled(image(9, 9), lambda pixels: pointwise(pixels) * torch.nan, 64, 0)


@given(st.integers(1, 50), st.integers(1, 50), st.integers(1, 20))
def test_blocks_hold_each_pixel_once(height, width, most):
    visits = np.zeros((height, width), int)
    for window in blocks(height, width, most):
        visits[window.slices] += 1
        assert max(window[2:]) <= most
    assert (visits == 1).all()
