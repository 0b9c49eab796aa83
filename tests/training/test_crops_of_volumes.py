"""The sampler and the store on three axes."""

from types import SimpleNamespace

import crops as sampling
import numpy as np
import pytest
from volume_files import placed, save_volume

from maskwright.schema.plan import Augment
from maskwright.schema.volume import UNIT, VolumeSpec
from maskwright.training.store import whole_blocks

SPEC = VolumeSpec(spacing=UNIT, usual_spacing=UNIT, ct=(None,))


def saved(folder, *masks):
    """Each image is bright where its mask is set."""
    for number, mask in enumerate(masks):
        save_volume(folder / "images" / f"{number}.nii.gz", placed(100 + 100 * mask.astype(np.int16), UNIT))
        save_volume(folder / "labels" / f"{number}.nii.gz", placed(mask, UNIT))
    return folder


def opened(folder, *masks, spec=SPEC):
    return sampling.opened(saved(folder, *masks), spec)


def crops_of(folder, masks, augment, shape, number):
    batch = sampling.all_crops(sampling.sampler_of(saved(folder, *masks), augment, shape, volume=SPEC), number)
    pairs = zip(batch.pixels.movedim(1, -1).numpy(), batch.labels.numpy(), strict=True)
    return [SimpleNamespace(pixels=pixels, labels=labels) for pixels, labels in pairs]


def with_box(shape, box, value=1):
    mask = np.zeros(shape, np.uint8)
    mask[box] = value
    return mask


@pytest.mark.parametrize("pool", [1 << 30, 100_000], ids=["whole", "in boxes"])
@pytest.mark.parametrize("warp", [0, 1])
def test_voxels_and_labels_move_together_and_no_class_is_invented(tmp_path, monkeypatch, warp, pool):
    monkeypatch.setattr("maskwright.training.stream.POOL_BYTES", pool)
    mask = np.kron(np.random.default_rng(0).integers(2, size=(3, 4, 5)), np.ones((8, 8, 8))).astype(np.uint8)
    augment = Augment(turn=True, warp=warp, tilt=20, light=0)
    crops = crops_of(tmp_path, [mask], augment, (12, 16, 20), 30)
    for crop in crops:
        assert crop.pixels.shape == (12, 16, 20, 1)
        assert ((crop.pixels[..., 0] > 0) == crop.labels)[crop.labels >= 0].mean() > (0.96 if warp else 0.9999)
    assert np.unique([crop.labels for crop in crops]).tolist() == [-1, 0, 1]


def test_a_crop_that_covers_its_volume_still_shifts(tmp_path):
    mask = with_box((20, 20, 20), np.s_[10, 10, 10])
    crops = crops_of(tmp_path, [mask], Augment(mirror=False, warp=0, rare=0), mask.shape, 60)
    places = np.concatenate([np.argwhere(crop.labels == 1) for crop in crops])
    assert (places.min(0).tolist(), places.max(0).tolist()) == ([8] * 3, [12] * 3)


def test_every_aimed_crop_shows_the_rare_class(tmp_path):
    mask = with_box((40, 60, 60), np.s_[20:22, 30:32, 14:16])
    hits = [
        sum((crop.labels == 1).any() for crop in crops_of(tmp_path, [mask], Augment(rare=rare, warp=0), (16,) * 3, 50))
        for rare in (0, 1)
    ]
    assert hits[0] < 10
    assert hits[1] == 50


@pytest.mark.parametrize("rare", [0, 1])
def test_a_small_volume_is_drawn_as_often_as_a_large_one(tmp_path, rare):
    """Each shows itself by its class 1 or 2, and both have the class 3."""
    small, large = np.full((12, 12, 12), 1, np.uint8), np.full((36, 36, 36), 2, np.uint8)
    small[::2], large[::2] = 3, 3
    crops = crops_of(tmp_path, [small, large], Augment(rare=rare, warp=0), (8, 8, 8), 100)
    assert 35 < sum((crop.labels == crop.labels.max() - 2).any() for crop in crops) < 65


def test_the_tile_to_validate_lies_on_the_labels_and_inside_the_volume(tmp_path):
    catalog, store = opened(tmp_path, with_box((20, 40, 30), np.s_[2:5, 35:, 14:17]))
    (volume,) = whole_blocks(catalog.samples)
    pixels, labels = store.read(store.around_labels(volume, (32, 16, 16)))
    assert labels.shape == (20, 16, 16)
    assert labels.sum() == 3 * 5 * 3
    np.testing.assert_array_equal(pixels[..., 0] > 0, labels)


def test_a_slice_comes_between_its_neighbours(tmp_path):
    catalog, store = opened(tmp_path, with_box((6, 20, 20), np.s_[3, 5:9]), spec=SPEC.replace(in_slices=True))
    pixels, labels = zip(*map(store.read, whole_blocks(catalog.samples)), strict=True)
    assert [one.sum() for one in labels] == [0, 0, 0, 80, 0, 0]
    assert [(one[5, 0] > 0).tolist() for one in pixels[2:5]] == np.eye(3, dtype=bool)[::-1].tolist()
