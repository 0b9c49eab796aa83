import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskwright.schema.window import blocks
from maskwright.tiling import tiler


def pointwise(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)


def tiled(pixels, forward, tile, overlap):
    found, visits = np.zeros((2, *pixels.shape[:2]), int)
    for part in tiler.blend(lambda w: pixels[w.slices], forward, pixels.shape[:2], 3, tile, overlap):
        found[part.window.slices] = part.indices()
        visits[part.window.slices] += 1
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
    monkeypatch.setattr(tiler, "_CARRIED_VALUES", 1)
    monkeypatch.setattr(tiler, "_READ_VALUES", 1)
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


@pytest.mark.parametrize("overlap", [0, 5, 15])
def test_probabilities_are_the_same_in_narrow_panels_as_whole(monkeypatch, overlap):
    monkeypatch.setattr(tiler, "_CARRIED_VALUES", 1)
    pixels = image(25, 97)
    found = torch.zeros(3, 25, 97)
    for part in tiler.blend(lambda w: pixels[w.slices], pointwise, (25, 97), 3, 16, overlap):
        found[:, *part.window.slices] += part.probabilities()
    torch.testing.assert_close(found, pointwise(pixels).softmax(0))


def test_a_wide_scene_is_read_in_small_windows_and_only_as_far_as_it_is_taken():
    windows = []

    def read(window):
        windows.append(window)
        return np.zeros((*window[2:], 3), np.float32)

    parts = tiler.blend(read, pointwise, (2000, 200_000), 3, 512, 32)
    assert next(parts).window[:2] == (0, 0)
    parts.close()
    assert len(windows) <= 3
    assert max(window.area for window in windows) <= 1 << 22
