from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskwright import tiler
from maskwright.schema.window import blocks, window_of


def pointwise(pixels):
    return torch.tensor(pixels).movedim(-1, 0)


def blended(pixels, forward, tile, overlap, **options):
    axes = [tiler.Axis(side, tile, overlap) for side in pixels.shape[:-1]]
    return tiler.blend(pixels.__getitem__, forward, axes, 3, **options)


def outputs(pixels, *arguments):
    found, visits = torch.zeros(3, *pixels.shape[:-1]), np.zeros(pixels.shape[:-1], int)
    for part in blended(pixels, *arguments):
        found[:, *part.box] = torch.as_tensor(part.mean())
        visits[part.box] += 1
        np.testing.assert_array_equal(part.pixels, pixels[part.box])
    assert (visits == 1).all()
    return found


def tiled(pixels, *arguments):
    return outputs(pixels, *arguments).argmax(0).numpy()


def image(*shape):
    return np.random.default_rng(0).random((*shape, 3), np.float32)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(16, 40), st.sampled_from([0, 1, 8, 15]))
def test_a_pointwise_model_gives_the_same_tiled_as_whole(height, width, tile, overlap):
    pixels = image(height, width)
    np.testing.assert_array_equal(tiled(pixels, pointwise, tile, overlap), pixels.argmax(2))


@given(st.lists(st.integers(1, 14), min_size=1, max_size=4), st.integers(6, 9), st.sampled_from([0, 1, 4]))
def test_any_number_of_axes_gives_the_weighted_mean_of_all_tiles_in_panels_or_in_slabs(shape, tile, overlap):
    def centred(pixels):
        return pointwise(pixels) - float(pixels.mean())

    pixels, axes = image(*shape), [tiler.Axis(side, tile, overlap) for side in shape]
    weight = torch.stack(torch.meshgrid([torch.tensor(axis.taper) for axis in axes], indexing="ij")).prod(0)
    sums, weights = torch.zeros(3, *shape), torch.zeros(shape)
    for position in np.ndindex(*map(len, axes)):
        box = tiler.tile_box(axes, position)
        sums[:, *box] += centred(pixels[box]) * weight
        weights[box] += weight

    with patch.object(tiler, "_CARRIED_VALUES", 1):
        torch.testing.assert_close(outputs(pixels, centred, tile, overlap), sums / weights)
        in_numpy = outputs(pixels, lambda tile: centred(tile).numpy(), tile, overlap)
        torch.testing.assert_close(in_numpy, sums / weights)
        slabs = tiler.slabs(blended(pixels, centred, tile, overlap, in_order=True), shape, 3)
        torch.testing.assert_close(torch.tensor(np.concatenate(list(slabs), 1)), sums / weights)


def test_blending_hides_seams_and_panels_change_nothing(monkeypatch):
    def blurred(pixels):
        return F.avg_pool2d(pointwise(pixels), 5, 1, 2)

    pixels = image(130, 397)
    whole, joined = tiled(pixels, blurred, 512, 0), tiled(pixels, blurred, 64, 16)
    assert (joined != whole).mean() < 0.002 < 0.02 < (tiled(pixels, blurred, 64, 0) != whole).mean()
    monkeypatch.setattr(tiler, "_CARRIED_VALUES", 1)
    monkeypatch.setattr(tiler, "_READ_VALUES", 1)
    np.testing.assert_array_equal(tiled(pixels, blurred, 64, 16), joined)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_only_needed_tiles_are_run_and_they_blend_as_ever(batch_size):
    pixels, run = image(100, 100), []
    counts = np.zeros((100, 100), bool)
    counts[20:30, 20:40] = counts[70:75, 25:30] = counts[22:26, 90:] = True

    def forward(tiles):
        run.extend(tiles.reshape(-1, 16, 16, 3))
        return np.moveaxis(tiles, -1, -3)

    joined = np.zeros(pixels.shape)
    for part in blended(pixels, forward, 16, 4, batch_size=batch_size, needed=lambda box: counts[box].any()):
        joined[part.box] = np.moveaxis(part.mean(), 0, 2)
    assert len(run) == 6 + 4 + 2
    np.testing.assert_allclose(joined[counts], pixels[counts], atol=1e-3)


def test_an_overlap_of_a_whole_tile_is_refused():
    with pytest.raises(ValueError, match="overlap"):
        tiled(image(99, 99), pointwise, 64, 64)


@given(st.integers(1, 50), st.integers(1, 50), st.integers(1, 20))
def test_blocks_hold_each_pixel_once(height, width, most):
    visits = np.zeros((height, width), int)
    for window in blocks(height, width, most):
        visits[window.slices] += 1
        assert max(window[2:]) <= most
    assert (visits == 1).all()


@pytest.mark.parametrize("overlap", [0, 5, 15])
def test_outputs_are_the_same_in_narrow_panels_as_whole(monkeypatch, overlap):
    monkeypatch.setattr(tiler, "_CARRIED_VALUES", 1)
    pixels = image(25, 97)
    torch.testing.assert_close(outputs(pixels, pointwise, 16, overlap), pointwise(pixels))


def test_a_wide_scene_is_read_in_small_windows_and_only_as_far_as_it_is_taken():
    windows = []

    def read(box):
        windows.append(window_of(box))
        return np.zeros((*windows[-1][2:], 3), np.float32)

    parts = tiler.blend(read, pointwise, [tiler.Axis(side, 512, 32) for side in (2000, 200_000)], 3)
    assert window_of(next(parts).box)[:2] == (0, 0)
    parts.close()
    assert len(windows) <= 3
    assert max(window.area for window in windows) <= 1 << 22
