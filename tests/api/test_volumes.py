"""Training, predicting and scoring volumes."""

import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import torch
from helpers import blob_set, cli, same, stop_at, weights
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage
from sharing import shared_fixture
from volume_files import ORIENTATIONS, SPACING, as_upright, organs, placed, save_volume, volume_set

import maskwright
from maskwright.io.marks import MarkReader
from maskwright.schema.sample import Label

THICK = (6.0, 1.25, 1.25)
VOXELS, LABELS = organs(50)


def train(folder, spacing, steps=40, **options):
    for seed, (split, number) in enumerate({"train": 4, "val": 1, "test": 2}.items()):
        volume_set(folder / "data" / split, number, 10 * seed, spacing=spacing)
    return maskwright.train(folder / "data", out=folder / "run", steps=steps, **options)


@shared_fixture
def in_3d(folder):
    return folder, train(folder, SPACING), SPACING


@shared_fixture
def in_slices(folder):
    return folder, train(folder, THICK, steps=80, model="tiny", set={"stages.detail.crop": 16}), THICK


@pytest.fixture(params=["in_3d", "in_slices"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_a_run_learns_and_is_scored_by_case(either):
    folder, result, spacing = either
    assert result.plan.model.is_3d == (spacing == SPACING)
    assert (result.scores.case_dice > 0.8, result.scores.images, result.scores.split) == (True, 2, "test")
    page = (folder / "run" / "report.html").read_text()
    assert f"<div>Case Dice<b>{100 * result.scores.case_dice:.1f}" in page
    assert not any(word in page for word in ("Photo", "producer"))
    lead = maskwright.compare(result, result).differences[0].headline
    assert (lead.name, lead.value) == ("case Dice", pytest.approx(result.scores.case_dice))


@pytest.mark.slow
def test_evaluate_counts_what_predict_writes(either, tmp_path):
    folder, result, _ = either
    maskwright.predict(folder / "run", folder / "data" / "test" / "images", out=tmp_path)
    scores = maskwright.score(tmp_path, folder / "data" / "test")
    assert (scores.confusion, scores.case_dice) == (result.scores.confusion, result.scores.case_dice)


@pytest.mark.slow
def test_predictions_land_on_the_same_points_in_all_48_orientations(either, tmp_path):
    folder, _, spacing = either
    image, suffixes = placed(VOXELS, spacing, tilt=0.1), [".nii.gz", ".nrrd", ".mha", ".nii", ""]
    inputs = [
        save_volume(tmp_path / "new" / f"{orientation}{suffixes[at % 5]}", image, orientation)
        for at, orientation in enumerate(ORIENTATIONS)
    ]
    maskwright.predict(folder / "run", tmp_path / "new", out=tmp_path / "out")
    masks = []
    for path in inputs:
        mask = SimpleITK.ReadImage(str(tmp_path / "out" / (f"{path.name}.nii.gz" if path.is_dir() else path.name)))
        masks.append(
            SimpleITK.GetArrayFromImage(SimpleITK.Resample(mask, image, interpolator=SimpleITK.sitkNearestNeighbor))
        )
        if path.is_file():
            assert mask.IsSameImageGeometryAs(SimpleITK.ReadImage(str(path)))
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
    assert (masks[0] == LABELS).mean() > 0.97


def test_a_volume_of_another_spacing_comes_back_on_its_own_grid(either, tmp_path):
    folder, _, spacing = either
    factors = (2, 3, 2 if spacing == SPACING else 1)
    image, label = (
        SimpleITK.Expand(placed(values, spacing), factors, SimpleITK.sitkNearestNeighbor) for values in (VOXELS, LABELS)
    )
    (mask,) = maskwright.predict(folder / "run", save_volume(tmp_path / "a.nrrd", image), out=tmp_path / "out").masks
    assert (as_upright(mask) == SimpleITK.GetArrayFromImage(label)).mean() > 0.96


def test_small_tiles_are_blended_into_the_mask_of_one_tile(in_3d, tmp_path):
    model = shutil.copytree(in_3d[0] / "run" / "model", tmp_path / "model")
    voxels = np.tile(VOXELS, (3, 3, 2))
    whole = maskwright.load(model).predict(voxels)
    config = json.loads((model / "model.json").read_text())
    config["model"] |= {"tile": 24, "overlap": 8, "volume": config["model"]["volume"] | {"depth": 16}}
    (model / "model.json").write_text(json.dumps(config))
    assert (maskwright.load(model).predict(voxels) == whole).mean() > 0.99
    assert np.unique(whole).tolist() == [0, 1, 2]


def test_an_mri_gives_one_mask_whatever_its_scale_of_values(in_3d):
    model = maskwright.load(in_3d[0] / "run")
    assert (model.predict(VOXELS * 4096.0) == model.predict(VOXELS)).all()


def test_a_mask_keeps_its_images_header(in_3d, tmp_path):
    image = nibabel.load(save_volume(tmp_path / "a.nii.gz", placed(VOXELS, tilt=0.2), "PSR"))
    stack = save_volume(tmp_path / "b.tif", VOXELS.astype(np.uint16))
    maskwright.predict(in_3d[0] / "run", [tmp_path / "a.nii.gz", stack], out=tmp_path / "out")
    header = nibabel.load(tmp_path / "out" / "a.nii.gz").header
    for field in ("dim", "pixdim", "srow_x", "srow_y", "srow_z", "quatern_b", "qform_code", "sform_code", "xyzt_units"):
        assert np.array_equal(header[field], image.header[field])
    with tifffile.TiffFile(tmp_path / "out" / "b.tif") as tiff:
        assert (tiff.series[0].shape, tiff.imagej_metadata["spacing"]) == (VOXELS.shape, 1000 * SPACING[0])


def test_areas_are_millilitres_and_each_extra_is_written(in_3d, tmp_path):
    image = save_volume(tmp_path / "a.nii.gz", VOXELS, "ASL")
    out = tmp_path / "out"
    maskwright.predict(in_3d[0] / "run", image, out=out, areas=True, confidence=True, overlays=True)
    voxels = np.bincount(as_upright(out / "a.nii.gz").ravel())
    rows = list(csv.DictReader((out / "areas.csv").read_text().splitlines()))
    assert [float(row["millilitres"]) for row in rows] == pytest.approx(voxels * np.prod(SPACING) / 1000)
    assert 33 <= as_upright(out / "confidence" / "a.nii.gz").min() < 100
    assert (out / "overlays" / "a.jpg").stat().st_size


@pytest.mark.slow
def test_an_onnx_file_gives_the_masks_of_its_model(either, tmp_path):
    folder, _, spacing = either
    image = save_volume(tmp_path / "a.mha", placed(np.tile(VOXELS, (2, 1, 2))[:-1, :-3], spacing), "RIA")
    maskwright.export(folder / "run", out=tmp_path / "model.onnx")
    exact = maskwright.load(folder / "run", precision="fp32").predict(image)
    assert (maskwright.load(tmp_path / "model.onnx").predict(image) == exact).mean() > 0.999


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights(either, tmp_path):
    folder, *_ = either
    options = {"plan": folder / "run" / "plan.json", "checkpoint_every": 10}
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(folder / "data", out=tmp_path / "run", sink=stop_at(20), **options)
    assert maskwright.resume(tmp_path / "run").resumed_from >= 10
    assert same(weights(tmp_path / "run"), weights(folder / "run"))


@pytest.mark.slow
def test_two_processes_train_on_volumes(in_3d, tmp_path):
    result = maskwright.train(in_3d[0] / "data", out=tmp_path / "run", steps=40, processes=2)
    assert (result.scores.case_dice > 0.9, result.scores.images) == (True, 2)


def test_a_users_3d_module_trains_on_patches(in_3d, tmp_path):
    def network():
        return torch.nn.Sequential(torch.nn.Conv3d(1, 8, 1), torch.nn.ReLU(), torch.nn.Conv3d(8, 3, 1))

    shapes = set()

    def augment(image, mask, _):
        shapes.add((image.shape[:3] == mask.shape, image.ndim))
        return image, mask

    result = maskwright.train(in_3d[0] / "data", out=tmp_path / "run", steps=3, model=network(), augment=augment)
    assert (result.plan.model.is_3d, shapes) == (True, {(True, 4)})
    assert maskwright.load(tmp_path / "run", module=network()).predict(VOXELS).shape == VOXELS.shape


def test_dice_and_distances_agree_with_monai(tmp_path):
    pairs = [(np.roll(organs(seed + 9)[1], seed, seed % 3), organs(seed)[1]) for seed in range(3)]
    for index, (predicted, truth) in enumerate(pairs):
        save_volume(tmp_path / "predicted" / f"{index}.nrrd", predicted, "RAS")
        save_volume(tmp_path / "labels" / f"{index}.nii.gz", truth, "SPR")
    scores = maskwright.score(tmp_path / "predicted", tmp_path / "labels", boundaries=True, tolerance=2.0)

    one_hot = [torch.eye(3)[np.stack(masks).astype(int)].movedim(-1, 1) for masks in zip(*pairs, strict=True)]
    dice = compute_dice(*one_hot, include_background=False)
    hd95 = compute_hausdorff_distance(*one_hot, percentile=95, spacing=SPACING)
    surface = compute_surface_dice(*one_hot, [2.0, 2.0], spacing=SPACING)
    assert scores.case_dice == pytest.approx(dice.mean().item())
    assert [item.boundaries.hd95 for item in scores.classes[1:]] == pytest.approx(hd95.mean(0).tolist())
    assert [item.boundaries.surface_dice for item in scores.classes[1:]] == pytest.approx(surface.mean(0).tolist())


@pytest.mark.parametrize(
    "call",
    [
        "review RUN",
        "embed RUN DATA --out OUT.npz",
        "distill RUN --out OUT",
        "export RUN --out OUT.onnx --int8",
        "predict RUN DATA/test/images --out OUT --polygons",
        "train DATA --out OUT --fps 3",
    ],
)
def test_a_command_that_cannot_take_volumes_says_so(in_3d, tmp_path, capsys, call):
    places = {"RUN": in_3d[0] / "run", "DATA": in_3d[0] / "data", "OUT": tmp_path / "out"}
    words = call.split()
    for name, path in places.items():
        words = [word.replace(name, str(path)) for word in words]
    code, result, _ = cli(capsys, *words)
    assert (code, "cannot" in result["error"], "volumes" in result["error"]) == (2, True, True)


def test_models_of_pictures_and_of_volumes_refuse_each_others_data(in_3d, trained, tmp_path):
    pictures = blob_set(tmp_path / "pictures", 2)
    with pytest.raises(maskwright.MaskwrightError, match="trained on volumes"):
        maskwright.predict(in_3d[0] / "run", pictures / "images", out=tmp_path / "a")
    with pytest.raises(maskwright.MaskwrightError, match="trained on 2-D images"):
        maskwright.predict(trained[1], in_3d[0] / "data" / "test" / "images", out=tmp_path / "b")
    with pytest.raises(maskwright.MaskwrightError, match="is for volumes"):
        maskwright.train(pictures, out=tmp_path / "c", model="tiny-3d", steps=2)


@pytest.mark.parametrize(("patch", "expected"), [([8, 32, 32], torch.float32), ([32, 32, 32], torch.bfloat16)])
def test_on_a_cpu_a_3d_model_learns_in_bfloat16_only_where_no_map_is_thin(tmp_path, patch, expected):
    volume_set(tmp_path / "data", 1, 0, spacing=SPACING)
    types = set()

    def note_type(layer, _, output):
        if isinstance(layer, torch.nn.Conv3d) and output.requires_grad:
            types.add(output.dtype)

    changes = {"precision": "bf16", "stages.detail.patch": patch}
    with torch.nn.modules.module.register_module_forward_hook(note_type):
        maskwright.train(tmp_path / "data", out=tmp_path / "run", steps=2, set=changes, device="cpu", score=False)
    assert types == {expected}


@pytest.mark.slow
def test_slicer_gets_named_segments_on_the_masks_own_points(either, tmp_path):
    folder, _, spacing = either
    image = save_volume(tmp_path / "a.nii.gz", placed(VOXELS, spacing, tilt=0.3), "RIA")
    (mask,) = maskwright.predict(folder / "run", image, out=tmp_path / "out", format="slicer").masks
    segments, mask = SimpleITK.ReadImage(tmp_path / "out/slicer/a.seg.nrrd"), SimpleITK.ReadImage(mask)
    assert [segments.GetMetaData(f"Segment{n}_{key}") for n in (0, 1) for key in ("Name", "LabelValue")] == list("1122")
    assert len(segments.GetMetaData("Segment1_Color").split()) == 3
    copy = Path(shutil.copy(tmp_path / "out/slicer/a.seg.nrrd", tmp_path))
    assert MarkReader().marked(Label(copy)).is_model_made
    moved = SimpleITK.Resample(segments, mask, interpolator=SimpleITK.sitkNearestNeighbor)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(moved), SimpleITK.GetArrayFromImage(mask))


@pytest.mark.slow
def test_each_case_has_its_true_and_predicted_millilitres(either):
    folder, result, spacing = either
    rows = list(csv.DictReader((folder / "run/scores.csv").read_text("utf-8-sig").splitlines()))
    for side, axis in (("true", 1), ("predicted", 0)):
        voxels = np.sum(result.scores.confusion, axis)[1]
        assert sum(float(row[f"{side} millilitres 1"]) for row in rows) == pytest.approx(
            voxels * np.prod(spacing) / 1000
        )


@pytest.mark.slow
def test_a_blurred_volume_is_unfamiliar_and_a_new_case_is_not(either, tmp_path):
    folder, _, spacing = either
    for name, voxels in (("plain", VOXELS), ("blurred", ndimage.gaussian_filter(VOXELS, 3))):
        save_volume(tmp_path / "new" / f"{name}.nii.gz", placed(voxels, spacing))
    found = maskwright.predict(folder / "run", tmp_path / "new", out=tmp_path / "out").unfamiliar
    assert [path.name for path in found] == ["blurred.nii.gz"]
