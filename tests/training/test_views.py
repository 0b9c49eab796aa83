"""Which tiles a frozen encoder sees, and the windows of them that a head learns from."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import blob_set, noise, save, stripes

from maskwright.data.reading import read_catalog
from maskwright.models.families import DEFAULT
from maskwright.models.networks.heads import CELLS, POINTS, ConvHead, MlpHead
from maskwright.models.segmenter import as_batch
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment, Stage
from maskwright.support.cache import ArrayCache
from maskwright.training.store import PixelStore
from maskwright.training.token_pool import TokenPool, label_points
from maskwright.training.views import View, diverse_first, grid_views, random_views

STRIDE = 14
STAGE = Stage(name="head", kind="head", steps=1, batch=8 * 9, window=3, rate=1)


def opened(folder, **options):
    catalog = read_catalog(folder, DataOptions(**options))
    return catalog, PixelStore(catalog, ArrayCache())


@pytest.mark.parametrize("orientation", range(8))
def test_a_view_can_be_undone(orientation):
    np.testing.assert_array_equal(
        View(None, orientation).undo(View(None, orientation).apply(noise(size=(3, 5)))), noise(size=(3, 5))
    )


def test_empty_images_take_turns_with_the_others(tmp_path):
    for index in range(20):
        save(tmp_path / "images" / f"{index}.png", noise(index))
        save(tmp_path / "masks" / f"{index}.png", stripes((0, 0, 0, index % 2)))
    first = diverse_first(opened(tmp_path)[0].samples)[:8]
    assert 3 <= sum(not sample.pixels[1] for sample in first) <= 5


def test_views_start_with_rare_classes_and_a_longer_list_extends_a_shorter(tmp_path):
    save(blob_set(tmp_path, 6) / "masks" / "s0n4.png", stripes((0, 1, 2, 9), (40, 48)))
    catalog, store = opened(tmp_path)
    assert diverse_first(catalog.samples)[0].name == "images/s0n4.png"
    few, every = (list(islice(grid_views(catalog.samples, store, 30, Augment()), number)) for number in (5, 1000))
    assert few == every[:5]
    assert len(every) == 6 * 4 * 2


def with_masks(folder, masks, **options):
    for index, mask in enumerate(masks):
        save(folder / "images" / f"{index}.png", noise(index, size=mask.shape))
        save(folder / "masks" / f"{index}.png", mask.astype(np.uint8))
    return opened(folder, **options)


def first_views(samples, store, number, side=40, seed=0, **augment):
    return list(islice(random_views(samples, store, side, Augment(**augment), seed), number))


def test_random_views_cover_the_images_evenly_up_to_their_borders(tmp_path):
    catalog, store = with_masks(tmp_path, [np.indices((120, 160))[1] // 5 % 2] * 4)
    views = first_views(catalog.samples, store, 96)
    covered = {sample.name: np.zeros((120, 160)) for sample in catalog.samples}
    for view in views:
        assert view.read(store)[1].shape == view.shape == (40, 40)
        covered[view.region.sample.name][view.region.window.slices] += 1
    is_covered = np.stack(list(covered.values())) > 0
    assert is_covered.mean() > 0.88, "Twice the area, drawn blindly, covers 0.86."
    assert is_covered[:, [0, -1]].mean() > 0.4, "Views that are placed evenly inside the image cover 0.07."
    assert views[:10] == first_views(catalog.samples, store, 10) != first_views(catalog.samples, store, 10, seed=1)


@pytest.mark.parametrize(
    ("augment", "expected"), [({"mirror": False}, {0}), ({}, {0, 1}), ({"turn": True}, {*range(8)})]
)
def test_random_views_take_only_the_orientations_that_the_plan_allows(tmp_path, augment, expected):
    catalog, store = with_masks(tmp_path, [stripes((0, 1))] * 2)
    assert {view.orientation for view in first_views(catalog.samples, store, 30, **augment)} == expected


def test_random_views_find_a_speck_and_still_show_the_empty_images(tmp_path):
    masks = np.zeros((10, 600, 600))
    masks[:5, 301:303, 301:303] = 1
    catalog, store = with_masks(tmp_path, masks)
    views = first_views(catalog.samples, store, 60, side=200)
    assert sum((view.read(store)[1] == 1).any() for view in views) >= 7, "Blindly, it is in 4."
    assert sum(not view.region.sample.pixels[1] for view in views) >= 10


@pytest.mark.parametrize("seed", range(4))
def test_every_class_is_in_a_view_however_small_it_is(tmp_path, seed):
    masks = np.zeros((30, 300, 300))
    for index in range(10):
        masks[index % 8, 25 * index + 9 :, 25 * index + 9 :][:3, :3] = 1 + index
    catalog, store = with_masks(tmp_path, masks, objects=False)
    views = first_views(catalog.samples, store, 10, seed=seed)
    assert set(np.concatenate([view.read(store)[1].ravel() for view in views]).tolist()) == set(range(11))


def test_a_few_views_of_a_large_scene_are_spread_over_it(tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.training.store.block_side", lambda _: 100)
    catalog, store = with_masks(tmp_path, [np.indices((1600, 400))[1] // 5 % 2] * 3)
    views = first_views(catalog.samples, store, 60, side=20)
    assert {view.region.block.top // 400 for view in views} == {0, 1, 2, 3}
    assert len({view.region.sample.name for view in views}) == 3


def test_a_subset_of_the_images_gets_mostly_the_same_views(tmp_path):
    catalog, store = with_masks(tmp_path, [np.roll(stripes((0, 1, 2), (90, 120)), 9 * at, 1) for at in range(10)])

    def places(samples, number):
        return {(one.region.sample.name, one.region.window) for one in first_views(samples, store, number)}

    assert len(places(catalog.samples[:8], 80) & places(catalog.samples, 100)) > 60


def test_label_points_lie_under_their_tokens():
    labels = np.kron(np.arange(16 * 24).reshape(16, 24), np.ones((3, 3))).astype(np.int16)
    np.testing.assert_array_equal(label_points(labels, (2, 3))[5], labels[24::3, 48::3])


@pytest.fixture
def telling(tmp_path):
    """Views in which a token's features, pixels and labels all are the same number. One is smaller than a window."""
    rng = np.random.default_rng(0)
    for index, grid in enumerate([(5, 6)] * 6 + [(2, 4)]):
        numbers = np.kron(rng.integers(12, size=grid), np.ones((STRIDE, STRIDE))).astype(np.uint8)
        save(tmp_path / "images" / f"{index}.png", np.dstack([numbers, numbers + 1, numbers + 2]))
        save(tmp_path / "masks" / f"{index}.png", numbers)
    catalog, store = opened(tmp_path)
    features = SimpleNamespace(
        spec=DEFAULT,
        tokens=lambda pixels: torch.tensor(pixels[::STRIDE, ::STRIDE, :1].repeat(64, 2)).half(),
        normalised=lambda pixels: as_batch(pixels).float(),
    )
    views = list(grid_views(catalog.samples, store, 100, Augment(turn=True)))

    def pool(room=1 << 24):
        made = TokenPool(store, features, ConvHead(64, 12, 3), 30, room)
        made.show(views, aimed=0.5)
        return made

    return pool


def drawn(pool, step, stage=STAGE, shard=range(8)):
    return pool.draw(stage, step, np.random.default_rng(step), np.array(shard))


@pytest.mark.parametrize("room", [1 << 24, 100_000], ids=["all", "in turns"])
def test_a_window_has_the_labels_and_pixels_of_its_tokens(telling, room):
    pool, outside = telling(room), 0
    for step in range(60):
        batch = drawn(pool, step)
        numbers = batch.tokens[..., 0]
        cells = numbers.repeat_interleave(CELLS, 1).repeat_interleave(CELLS, 2)
        assert ((batch.labels == cells) | (batch.labels == IGNORE)).all()
        assert batch.pixels[:, 0, POINTS // 2 :: POINTS, POINTS // 2 :: POINTS].equal(numbers)
        outside += int((batch.labels == IGNORE).any((1, 2)).sum())
    assert 0 < outside < 60


@pytest.mark.parametrize(("aimed", "expected"), [(0, [100 / 3200, 1 / 3200]), (1, [10 / 22, 1 / 22])])
def test_aimed_windows_show_a_small_defect_beside_a_large_one(tmp_path, aimed, expected):
    """Their fractions of the windows follow their areas, or if aimed, the roots of those."""
    masks = np.zeros((8, 280, 280))
    masks[0, :140, :140], masks[1, 140:154, 140:154] = 1, 1
    catalog, store = with_masks(tmp_path, masks)
    is_late = torch.arange(400).view(20, 20, 1) >= 200
    features = SimpleNamespace(spec=DEFAULT, tokens=lambda _: is_late.half(), normalised=as_batch)
    pool = TokenPool(store, features, MlpHead(1, 2), 400, 1 << 24)
    pool.show(list(grid_views(catalog.samples, store, 280, Augment(mirror=False))), aimed)
    batch = drawn(pool, 0, STAGE.replace(batch=3000, window=1), range(3000))
    in_a_defect = batch.tokens.flatten()[batch.labels[:, 0, 0] == 1].long()
    assert (in_a_defect.bincount(minlength=2) / 3000).tolist() == pytest.approx(expected, rel=0.15, abs=0.005)


@pytest.mark.parametrize("room", [1 << 24, 100_000], ids=["all", "in turns"])
def test_a_batch_depends_only_on_its_step_whatever_the_shard(telling, room):
    pool, stage = telling(room), STAGE.replace(dropout=0.25)
    *_, whole = (drawn(pool, step, stage) for step in range(70))
    part = drawn(telling(room), 69, stage, shard=[1, 4])
    assert all(getattr(part, name).equal(getattr(whole, name)[[1, 4]]) for name in ("tokens", "labels", "pixels"))
    assert (whole.tokens.amax((1, 2)) == 0).float().mean() == pytest.approx(0.25, abs=0.06)
