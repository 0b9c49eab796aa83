"""One scene gets a held-out score that a leak cannot flatter."""

import shutil

import numpy as np
import pytest
import rasterio
from helpers import UTM, cli, save, save_tiff
from scene_splits import CLASSES, NO_LABEL, coverage, random_scene, write_scene
from scipy import ndimage
from sharing import shared_fixture

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.data.splits import holdout
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions


def labels_of(catalog, split):
    (sample,) = catalog.split(split)
    with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
        return reader.all_labels()


def scene(folder, seed=0, *, sparse, width=32):
    pixels, labels, fields = random_scene(width, np.random.default_rng(seed), sparse=sparse)
    return read_catalog(write_scene(folder, pixels, labels), DataOptions()), fields


@pytest.mark.parametrize("seed", range(3))
def test_blocks_lie_apart_and_share_few_fields(tmp_path, seed):
    catalog, fields = scene(tmp_path, seed, sparse=False)
    trained, held = labels_of(catalog, "train"), labels_of(catalog, "val")
    assert ndimage.distance_transform_edt(trained < 0)[held >= 0].min() > 24
    assert np.isin(fields[held >= 0], fields[trained >= 0]).mean() < 0.15
    assert set(np.unique(held)) == set(np.unique(trained)) == {-1, *range(CLASSES)}


@pytest.mark.parametrize("seed", range(3))
def test_sparse_labels_are_held_out_as_whole_polygons(tmp_path, seed):
    catalog, fields = scene(tmp_path, seed, sparse=True)
    trained, held = labels_of(catalog, "train"), labels_of(catalog, "val")
    assert not set(fields[held >= 0]) & set(fields[trained >= 0])
    assert (trained >= 0).sum() + (held >= 0).sum() == catalog.samples[0].pixels.sum()
    assert set(np.unique(held)) == set(np.unique(trained)) == {-1, *range(CLASSES)}


def test_a_scene_with_a_rare_class_in_every_block_holds_out_whole_fields(tmp_path):
    rng = np.random.default_rng(0)
    crops = rng.integers(1, 12, (16, 16)).astype(np.uint8)
    crops[1::2, 1::2] = np.arange(12, 76).reshape(8, 8)
    save(tmp_path / "images/scene.png", rng.integers(0, 256, (160, 160, 3), np.uint8))
    save(tmp_path / "masks/scene.png", np.kron(crops, np.ones((10, 10), np.uint8)))
    catalog = read_catalog(tmp_path, DataOptions(objects=False))
    trained, held = (labels_of(catalog, split)[5::10, 5::10] for split in ("train", "val"))
    assert (set(crops[trained >= 0]), set(crops[held >= 0])) == (set(range(1, 76)), set(range(1, 12)))


@pytest.mark.parametrize("sparse", [False, True])
def test_folds_score_each_label_once(tmp_path, sparse):
    catalog, _ = scene(tmp_path, sparse=sparse)
    dealt = holdout.deal(holdout.for_folds(catalog, 3), 3)
    times = sum((labels_of(fold, "val") >= 0).astype(int) for fold in dealt)
    assert (times.max(), times.sum()) == (1, catalog.samples[0].pixels.sum())
    assert not any(((labels_of(fold, "val") >= 0) & (labels_of(fold, "train") >= 0)).any() for fold in dealt)


@pytest.mark.slow
def test_intervals_over_blocks_hold_the_true_score():
    share, width = coverage(16, 20, sparse=False)
    assert share >= 0.85
    assert width < 0.3


@shared_fixture
def mapped(folder):
    """A georeferenced scene with a polygon in some of its fields, whose classes are random, and a run on it."""
    pixels, labels, fields = (one[:256, :256] for one in random_scene(24, np.random.default_rng(0), sparse=True))
    save_tiff(folder / "data/images/scene.tif", pixels, **UTM)
    save_tiff(folder / "data/masks/scene.tif", np.where(fields % 4, labels, NO_LABEL).astype(np.uint8), **UTM)
    result = maskwright.train(
        folder / "data", out=folder / "run", model="tiny", steps=90, folds=2, set={"stages.detail.batch": 4}
    )
    return folder, result, pixels, np.where(fields % 4, NO_LABEL, labels).astype(np.uint8)


@pytest.mark.slow
def test_random_classes_score_at_chance_and_the_training_score_is_no_headline(mapped):
    folder, result, *_ = mapped
    assert (result.scores.held_out, result.scores.part_kind) == (True, "region")
    assert result.scores.accuracy < 1 / CLASSES + 0.17
    assert "judge those by eye" in result.scores.note
    on_all = maskwright.evaluate(folder / "run", folder / "data")
    assert on_all.held_out is False
    assert on_all.accuracy > result.scores.accuracy + 0.15
    assert str(on_all).startswith("There is no held-out score")


@pytest.mark.slow
def test_the_run_has_its_map_and_a_review_of_parts(mapped, monkeypatch):
    monkeypatch.setattr("maskwright.planning.planner._REVIEW_CROP_STEPS", 40)
    run = mapped[0] / "run"
    with rasterio.open(run / "maps/images/scene.tif") as file:
        assert (file.shape, file.transform) == ((256, 256), UTM["transform"])
    assert maskwright.evaluate(run).confusion == mapped[1].scores.confusion
    suspects = maskwright.review(run, folds=2).suspects
    assert {suspect.image for suspect in suspects} == {"images/scene.tif"}
    assert suspects[0].reason.startswith(f"The region at row {suspects[0].box[0]}")


def test_a_run_that_lacks_its_map_or_its_card_gets_them_from_resume(mapped, tmp_path):
    run = shutil.copytree(mapped[0] / "run", tmp_path / "run")
    files = [run / "maps/images/scene.tif", run / "model/README.md"]
    before = [path.read_bytes() for path in files]
    shutil.rmtree(run / "maps")
    files[1].unlink()
    assert maskwright.resume(run).scores == mapped[1].scores
    assert [path.read_bytes() for path in files] == before


@pytest.mark.slow
def test_a_run_is_not_finished_before_its_map(mapped, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("maskwright.training.evaluation.run_jobs", interrupt)
        with pytest.raises(KeyboardInterrupt):
            maskwright.train(mapped[0] / "data", out=tmp_path, model="tiny", steps=2)
    assert not (tmp_path / "scores.json").exists()
    maskwright.resume(tmp_path)
    assert all((tmp_path / name).is_file() for name in ("maps/images/scene.tif", "model/README.md", "scores.json"))


def test_held_out_follows_the_labelled_pixels_and_not_the_file(mapped, tmp_path):
    folder, _, pixels, other_polygons = mapped
    new = shutil.copytree(folder / "data", tmp_path / "new")
    save_tiff(new / "masks/scene.tif", other_polygons, **UTM)
    assert maskwright.evaluate(folder / "run", new).held_out is True

    place = UTM | {"transform": UTM["transform"] @ rasterio.Affine.translation(100, 50)}
    with rasterio.open(folder / "data/masks/scene.tif") as file:
        save_tiff(tmp_path / "crop/masks/piece.tif", file.read(1)[50:, 100:], **place)
    save_tiff(tmp_path / "crop/images/piece.tif", pixels[50:, 100:], **place)
    assert maskwright.evaluate(folder / "run", tmp_path / "crop").held_out is False


def test_where_nothing_can_be_held_out_that_is_said_first(tmp_path, capsys):
    pixels, labels, _ = (one[:40, :40] for one in random_scene(12, np.random.default_rng(0), sparse=False))
    save(tmp_path / "data/images/a.png", pixels)
    save(tmp_path / "data/masks/a.png", labels)
    code, result, _ = cli(
        capsys, "train", tmp_path / "data", "--out", tmp_path / "run", "--model", "tiny", "--steps", 4
    )
    page = (tmp_path / "run/report.html").read_text()
    assert (code, result["scores"]["held_out"]) == (0, False)
    assert page.index("There is no held-out score") < page.index("mIoU")


@shared_fixture
def in_blocks(folder):
    """A run on one picture that is labelled all over, and has no place on the map."""
    pixels, labels, _ = random_scene(24, np.random.default_rng(1), sparse=False)
    result = maskwright.train(
        write_scene(folder / "data", pixels, labels),
        out=folder / "run",
        model="tiny",
        steps=30,
        set={"stages.detail.batch": 4},
    )
    return result, pixels, labels


@pytest.mark.slow
def test_evaluate_and_the_probe_score_the_same_parts(in_blocks, tmp_path):
    result, *_ = in_blocks
    assert "What is held out" in (result.run / "report.html").read_text()
    assert maskwright.evaluate(result.run).confusion == result.scores.confusion
    assert maskwright.embed(result.run, out=tmp_path / "features.npz", probe=True).probe.split == "val"


def test_a_copy_is_not_held_out_with_other_labels_or_in_another_pose(in_blocks, tmp_path):
    result, pixels, labels = in_blocks
    relabelled = np.where(np.arange(len(labels)) < 100, 0, labels).astype(np.uint8)
    copies = [(pixels // 2, relabelled), (pixels[:, ::-1], labels[:, ::-1]), (np.rot90(pixels), np.rot90(labels))]
    for number, copy in enumerate(copies):
        assert maskwright.evaluate(result.run, write_scene(tmp_path / str(number), *copy)).held_out is False


@pytest.mark.slow
def test_a_run_knows_which_parts_its_teacher_or_its_start_has_seen(in_blocks, tmp_path):
    result, pixels, labels = in_blocks
    assert maskwright.distill(result.run, out=tmp_path / "student", model="tiny", steps=2).scores.held_out is True
    again = write_scene(tmp_path / "data", pixels // 2, labels)
    assert maskwright.train(again, out=tmp_path / "tuned", init=result.run, steps=2).scores.held_out is False
