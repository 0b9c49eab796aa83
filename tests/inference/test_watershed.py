"""Finding and measuring objects, against scikit-image, and whatever the strips."""

from unittest.mock import patch

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from object_files import cells, clouds, same_partition
from skimage import measure

from maskwright.inference import watershed
from maskwright.inference.measurements import ObjectMeter, in_real_units
from maskwright.io.raster import ArrayRaster, PixelSize
from maskwright.io.volume import ArrayVolume, VolumeRaster
from maskwright.models.targets import LEVELS, distance_map
from maskwright.schema.model_config import PostProcessingConfig
from maskwright.schema.window import blocks

seeds = st.integers(0, 10**6)
shapes = st.tuples(st.integers(1, 40), st.integers(2, 40)) | st.tuples(*[st.integers(2, 11)] * 3)
strip_sizes = st.sampled_from([1, 90, 400, 10**6])


def raster_of(indices):
    values = indices.astype(np.uint8)
    return ArrayRaster(values) if indices.ndim == 2 else VolumeRaster(ArrayVolume(values))


def strips_of(indices, depths=None, min_size=0, strip_pixels=10**6):
    image = raster_of(indices)
    with (
        patch.object(watershed, "_STRIP_PIXELS", strip_pixels),
        watershed.InstanceFinder(image, background=0) as finder,
    ):
        for block in list(blocks(image.height, image.width, 13))[::-1]:
            parts = [one.reshape(-1, image.width)[block.slices] for one in (indices, depths) if one is not None]
            finder.add(block, *parts)
        return finder.find(PostProcessingConfig(min_size=min_size)), list(finder.strips())


def numbered(indices, *arguments, **options):
    count, strips = strips_of(indices, *arguments, **options)
    numbers = np.concatenate([numbers for *_, numbers in strips]).reshape(indices.shape)
    assert count == numbers.max()
    return numbers


@given(seeds, shapes, strip_sizes)
def test_without_depths_objects_are_the_connected_regions_in_reading_order(seed, shape, strip_pixels):
    indices, _ = clouds(seed, shape)
    np.testing.assert_array_equal(numbered(indices, strip_pixels=strip_pixels), measure.label(indices))


@given(seeds, shapes, strip_sizes, st.sampled_from([0, 6]))
def test_objects_do_not_depend_on_the_strips_and_each_is_one_piece_of_one_class(seed, shape, strip_pixels, min_size):
    indices, depths = clouds(seed, shape)
    numbers = numbered(indices, depths, min_size, strip_pixels)
    np.testing.assert_array_equal(numbers, numbered(indices, depths, min_size))
    assert same_partition(numbers, measure.label(3 * numbers + indices * (numbers > 0)))
    assert (np.bincount(numbers.ravel())[1:] >= min_size).all()


@given(seeds, shapes, strip_sizes)
def test_only_regions_under_the_least_size_become_background(seed, shape, strip_pixels):
    indices, depths = clouds(seed, shape)
    regions = measure.label(indices)
    expected = indices * (np.bincount(regions.ravel())[regions] >= 9)
    _, strips = strips_of(indices, depths, 9, strip_pixels)
    np.testing.assert_array_equal(np.concatenate([kept for _, kept, _ in strips]).reshape(shape), expected)


def test_a_speck_without_a_middle_stays_in_the_mask_and_is_no_object():
    indices, depths = np.zeros((2, 30, 40), np.int16)
    indices[1:4, 1:4] = indices[1:4, 8:11] = indices[8:28, 2:30] = 1
    depths[2, 9] = LEVELS
    count, [(_, kept, numbers)] = strips_of(indices, depths)
    assert (count, numbers[2, 2], numbers[2, 9], numbers[9, 9]) == (2, 0, 1, 2)
    np.testing.assert_array_equal(kept, indices)


def rings_and_bars():
    numbers = np.zeros((70, 120), np.uint8)
    cv2.circle(numbers, (22, 22), 14, 1, 6)
    cv2.circle(numbers, (55, 22), 14, 2, 6)
    numbers[48:55, 3:110], numbers[55:64, 20:], numbers[:48, 100:107] = 3, 4, 3
    return numbers


@pytest.mark.parametrize("truth", [cells(0)[1], rings_and_bars()], ids=["round", "hollow and long"])
def test_true_depths_part_objects_that_touch_and_leave_each_whole(truth):
    assert measure.label(truth > 0).max() < truth.max()
    numbers = numbered((truth > 0).astype(np.int16), distance_map(truth), strip_pixels=500)
    assert numbers.max() == truth.max()
    for number in range(1, truth.max() + 1):
        assert np.bincount(numbers[truth == number]).max() > 0.9 * (truth == number).sum()


def test_depth_peaks_in_each_object_of_any_size_and_the_border_of_the_image_is_no_edge():
    numbers = np.zeros((20, 30), np.int32)
    numbers[2, 2], numbers[5:16, 5:16], numbers[:, 25:] = 7, 0xFFFFFF, 3
    depths = distance_map(numbers)
    assert depths[2, 2] == depths[10, 10] == depths[0, 29] == LEVELS
    assert (depths[5, 10], depths[0, 25]) == (round(LEVELS / 4.5), round(LEVELS / 3.75))
    np.testing.assert_array_equal(depths > 0, numbers > 0)


def measured(indices, depths, values, strip_pixels, image):
    count, strips = strips_of(indices, depths, strip_pixels=strip_pixels)
    meter = ObjectMeter(indices.shape, count, layers=1)
    for window, kept, numbers in strips:
        meter.add(window, numbers, kept, [values.reshape(-1, image.width)[window.slices]])
    measures = meter.finish()
    return measures, in_real_units(measures, image)


@pytest.mark.slow
@given(seeds, strip_sizes, st.sampled_from([(1, 1), (0.25, 0.25), (0.5, 2)]))
def test_measures_of_a_picture_are_those_of_scikit_image(seed, strip_pixels, spacing):
    indices, depths = clouds(seed, (31, 37))
    image = raster_of(indices)
    image.pixel_size = PixelSize(*spacing, "µm")
    measures, table = measured(indices, depths, depths, strip_pixels, image)
    regions = measure.regionprops(numbered(indices, depths), depths, spacing=spacing)

    found = {"area": table["area"], "num_pixels": table["pixels"], "intensity_mean": measures.means[:, 0]}
    found |= {"axis_major_length": table["major_axis"], "axis_minor_length": table["minor_axis"]}
    found["centroid"] = np.column_stack([table["y"], table["x"]]) * spacing
    found["bbox"] = np.column_stack([measures.first, measures.last + 1])
    if spacing[0] == spacing[1]:
        found["perimeter"] = table["perimeter"]
    for name, values in found.items():
        np.testing.assert_allclose(values, [region[name] for region in regions], atol=1e-5, err_msg=name)
    assert measures.indices.tolist() == [indices[tuple(region.coords[0])] for region in regions]


def test_a_perimeter_counts_each_direction_with_its_own_side_of_the_pixel():
    indices = np.pad(np.ones((5, 11), np.int16), 2)
    image = raster_of(indices)
    image.pixel_size = PixelSize(3, 0.5, "mm")
    _, table = measured(indices, None, indices, 1, image)
    assert table["perimeter"].tolist() == pytest.approx([2 * (4 * 3 + 10 * 0.5)])


@pytest.mark.slow
@given(seeds, strip_sizes)
def test_measures_of_a_volume_are_those_of_scikit_image(seed, strip_pixels):
    indices, depths = clouds(seed, (9, 10, 11))
    image, spacing = raster_of(indices), (2.0, 0.5, 0.75)
    image.set_spacing(spacing)
    _, table = measured(indices, depths, depths, strip_pixels, image)
    regions = measure.regionprops(numbered(indices, depths), spacing=spacing)
    np.testing.assert_allclose(table["volume"], [region.area for region in regions])
    np.testing.assert_allclose(table["major_axis"], [region.axis_major_length for region in regions], atol=1e-5)
    centres = np.column_stack([table[axis] for axis in "zyx"]) * spacing
    np.testing.assert_allclose(centres, [region.centroid for region in regions], atol=1e-9)


@given(seeds, shapes, strip_sizes)
def test_just_the_objects_under_the_least_confidence_become_background(seed, shape, strip_pixels):
    indices, depths = clouds(seed, shape)
    depths, confidences = depths | 192, clouds(seed + 1, shape)[1]  # Every object has a middle.
    numbers, image = numbered(indices, depths), raster_of(indices)
    means = np.bincount(numbers.ravel(), confidences.ravel()) / np.bincount(numbers.ravel()).clip(min=1)
    expected = numbers * (means >= LEVELS / 2)[numbers]
    with patch.object(watershed, "_STRIP_PIXELS", strip_pixels), watershed.InstanceFinder(image, 0) as finder:
        finder.add(image.whole, *(one.reshape(-1, image.width) for one in (indices, depths, confidences)))
        finder.find(PostProcessingConfig(min_confidence=0.5))
        _, kept, found = zip(*finder.strips(), strict=True)
    assert same_partition(np.concatenate(found).reshape(shape), expected)
    np.testing.assert_array_equal(np.concatenate(kept).reshape(shape), indices * (expected > 0))
