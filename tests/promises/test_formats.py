"""What each format stored must always open. The files in the folders beside this one are generated, and never change."""

import csv
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import logged, stop_at, understood, weights
from paint_client import Client
from PIL import Image
from safetensors.torch import save_file

import maskwright
from maskwright import kit
from maskwright.apps.paint.jobs import WrittenMasks
from maskwright.data.reading import read_catalog
from maskwright.data.splits.leakage import seen_by, which_are_seen
from maskwright.inference.familiarity import Plane, describe
from maskwright.inference.slides import for_model
from maskwright.io.ledger import Ledger
from maskwright.io.opening import open_raster
from maskwright.models.families import PRESETS
from maskwright.models.segmenter import Segmenter
from maskwright.schema.catalog import DataOptions
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.run_record import DataRecord
from maskwright.schema.scores import Scores

STORED = Path(__file__).with_name("format1")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy to work in. The runs name their data by the relative path `data`."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Path()


@pytest.fixture
def stored_in_format_2(tmp_path, monkeypatch):
    """Its data has a file for each band, numbered objects, and an image with nothing in it."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format2"), tmp_path / "stored"))


@pytest.fixture
def stored_in_format_3(tmp_path, monkeypatch):
    """Goes into a copy of one of its folders."""
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED.with_name("format3") / name, tmp_path / name))


def holds(now, old):
    if isinstance(old, dict):
        return all(holds(now[key], value) for key, value in old.items() if key != "format")
    return all(holds(*pair) for pair in zip(now, old, strict=True)) if isinstance(old, list) else now == old


def distance(first, second):
    return sum((value - second[key]).square().sum() for key, value in first.items() if value.is_floating_point()).sqrt()


@pytest.mark.parametrize("model", ["finished", "finished/model", "model.onnx"])
def test_a_model_gives_the_masks_that_it_gave(stored, model):
    masks = maskwright.predict(model, "data/test/images", out="new").masks
    new, old = (np.stack([Image.open(folder / path.name) for path in masks]) for folder in (Path("new"), Path("masks")))
    assert (np.unique(old).tolist(), (new == old).mean() > 0.999) == ([0, 3, 7], True)
    assert [item.name for item in maskwright.load(model).classes] == ["ground", "pond", "hedge"]


def test_a_model_of_format_1_predicts_in_float32_without_a_flag(stored):
    maskwright.predict("finished", "data/test/images", out="exact", precision="fp32", confidence=True)
    maskwright.predict("finished", "data/test/images", out="usual", confidence=True)
    for path in Path("exact/confidence").iterdir():
        assert path.read_bytes() == Path("usual/confidence", path.name).read_bytes()
    again = maskwright.predict("finished", "data/test/images", out="exact")
    assert again.skipped == len(again.masks)


def test_a_finished_run_is_scored_compared_and_reported(stored):
    was = json.loads(Path("finished/scores.json").read_text())
    assert maskwright.resume("finished").scores.miou == was["miou"]
    again = maskwright.evaluate("finished")
    assert (again.miou, again.held_out) == (pytest.approx(was["miou"], abs=1e-3), True)
    assert maskwright.compare("finished", "finished").miou == pytest.approx(was["miou"])
    page = maskwright.report("finished").file.read_text()
    suspect = json.loads(Path("finished/review.json").read_text())["suspects"][0]["image"]
    assert all(text in page for text in (f"{100 * was['miou']:.1f}", suspect, "data:image"))


def test_an_unfinished_run_goes_on_at_its_learning_rates_and_ends_near_the_unbroken_one(stored):
    stopped = torch.load("unfinished/checkpoints/step-00000036.pt", weights_only=True)["objects"]["model"]
    assert maskwright.resume("unfinished", "data").resumed_from == 36
    resumed, whole = ([(row["step"], row["rate"]) for row in logged(Path(run))] for run in ("unfinished", "finished"))
    np.testing.assert_allclose(resumed, whole)
    # Its last steps take other random crops than they did in release 1.
    unbroken = weights(Path("finished"))
    assert distance(weights(Path("unfinished")), unbroken) < 0.3 * distance(stopped, unbroken)


def test_a_run_of_format_1_still_leaves_out_what_it_left_out(stored):
    options = DataRecord.load(Path("unfinished/data.json")).options
    assert (options.objects, options.missing_labels) == (False, "skip")
    maskwright.resume("unfinished")
    assert json.loads(Path("unfinished/data.json").read_text())["format"] == DataRecord.FORMAT
    assert DataRecord.load(Path("unfinished/data.json")).options == options


@pytest.mark.parametrize("model", ["finished", "model.onnx"])
def test_a_model_of_format_2_gives_the_masks_that_it_gave(stored_in_format_2, model):
    maskwright.predict(model, "data/test/images", out="new")
    assert maskwright.score("new", "masks").accuracy > 0.999


def test_a_stored_bfloat16_model_predicts_as_its_onnx_file_with_no_flag(stored_in_format_2):
    assert json.loads(Path("finished/model/model.json").read_text())["model"]["precision"] == "bf16"
    for model, out in (("finished", "torch"), ("model.onnx", "onnx")):
        maskwright.predict(model, "data/test/images", out=out)
    assert maskwright.score("torch", "onnx").accuracy > 0.999
    image = np.random.default_rng(0).integers(3000, size=(40, 50, 2), dtype=np.uint16)
    usual, exported = (maskwright.load(model).probabilities(image) for model in ("finished", "model.onnx"))
    np.testing.assert_allclose(usual, exported, atol=1e-4)
    assert np.abs(maskwright.load("finished", precision="bf16").probabilities(image) - exported).max() > 1e-4
    with pytest.raises(ValueError, match="'half'; choose from auto, fp32"):
        maskwright.load("finished", precision="half")


def store_as_int8(run):
    """As format 2 stored a run on a frozen DINOv2 where the processor had VNNI. Real weights are too large to keep."""
    grids = {"byte_grids.narrow": torch.ones(3, 3, 2, 384), "byte_grids.wide": torch.ones(3, 2, 1536)}
    for path in (*run.glob("**/plan.json"), *run.glob("model/model.json")):
        content = json.loads(path.read_text())
        content["model"]["precision"] = "int8"
        path.write_text(json.dumps(content))
    for path in run.glob("checkpoints/*.pt"):
        content = torch.load(path, weights_only=True)
        content["objects"]["model"] |= grids
        content["values"]["plan"]["model"]["precision"] = content["values"]["card"]["model"]["precision"] = "int8"
        torch.save(content, path)
    for path in run.glob("model/model.safetensors"):
        save_file(weights(run) | {f"encoder.{key}": value for key, value in grids.items()}, path)


@pytest.mark.slow
def test_an_int8_run_of_format_2_resumes_and_predicts_in_float32(stored):
    plan = Plan.load(Path("finished/plan.json"))
    plan.replace(
        model=PRESETS["dinov2-small"].replace(head="tokens", blocks=3, detail=()),
        stages=(Stage(name="head", kind="head", steps=6, batch=16, rate=1e-3),),
        cached_views=2,
        checkpoint_every=2,
    ).save(Path("plan.json"))
    with pytest.raises(KeyboardInterrupt):
        maskwright.train("data", out="run", plan="plan.json", sink=stop_at(3))
    store_as_int8(Path("run"))
    assert maskwright.resume("run").resumed_from > 0
    image = next(Path("data/test/images").iterdir())
    expected = maskwright.load("run", precision="fp32").probabilities(image)
    store_as_int8(Path("run"))
    np.testing.assert_array_equal(maskwright.load("run").probabilities(image), expected)


@pytest.mark.parametrize(("kind", "suffix"), [("volumes", ".nii.gz"), ("objects", ".png")])
def test_models_of_volumes_and_of_objects_find_what_they_found(stored_in_format_2, kind, suffix):
    model, expected = maskwright.load(f"{kind}/model"), np.load(f"{kind}/objects.npz")["numbers"]
    assert expected.max() > 1
    assert (model.objects(f"{kind}/image{suffix}") == expected).mean() > 0.999


@pytest.mark.slow
@pytest.mark.lowest
def test_runs_of_format_2_are_scored_and_go_on(stored_in_format_2):
    was = json.loads(Path("finished/scores.json").read_text())["miou"]
    assert maskwright.evaluate("finished").miou == pytest.approx(was, abs=0.01)
    assert maskwright.resume("finished").fps == json.loads(Path("finished/rate.json").read_text())["fps"]
    resumed = maskwright.resume("unfinished")
    assert (resumed.resumed_from, resumed.scores.miou) == (36, pytest.approx(was, abs=0.02))


def test_a_painting_has_the_labels_that_it_had_and_its_run_the_same_parts(stored_in_format_2):
    result, masks = understood("painted/painting")
    assert [item.name for item in result.classes] == ["background", "pond", "hedge"]
    np.testing.assert_array_equal(masks["a"], Image.open("painted/labels.png"))
    was, again = json.loads(Path("painted/run/scores.json").read_text()), maskwright.evaluate("painted/run")
    assert [item.pixels for item in again.classes] == [item["pixels"] for item in was["classes"]]
    assert (again.parts, again.held_out) == (was["parts"], True)


def test_a_plan_runs_with_every_setting_that_it_holds(stored):
    was = json.loads(Path("finished/plan.json").read_text())
    result = maskwright.train("data", out="again", plan="finished/plan.json")

    assert holds(result.plan.model_dump(mode="json"), was)
    assert result.scores.miou > 0.8


def test_a_checkpoint_of_the_kit_restores_every_part(stored):
    model, generator = torch.nn.Linear(2, 1), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {
        "model": model,
        "optimizer": optimizer,
        "steps": kit.Steps(model, optimizer=optimizer),
        "meters": kit.Meters(),
        "matrix": kit.ConfusionMatrix(2),
        "images": kit.PerImageIoU(2),
        "stopping": kit.EarlyStopping(3),
        "generator": generator,
        "random": kit.RandomState(),
    }
    restored = kit.Checkpoints("kit").restore(parts)
    assert (restored.step, restored.best, restored.values) == (7, 0.5, {"epoch": 2})
    assert (model.weight.tolist(), optimizer.param_groups[0]["lr"], parts["steps"].step) == ([[1, 2]], 0.25, 7)
    assert (parts["meters"]["loss"].mean, parts["stopping"].best) == (1.5, 0.5)
    assert (parts["matrix"].counts.tolist(), parts["images"].compute()) == ([[1, 1], [0, 1]], 0.5)
    assert generator.bit_generator.state == np.random.default_rng(5).bit_generator.state
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))


def logits_for_named_weights(config):
    """Each weight is drawn from its key, so a renamed, reshaped or differently used one changes the answer."""
    model = Segmenter(ModelConfig.load(config)).eval()
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            drawn = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, value.shape))
            plain = value.ndim < 2 and not key.endswith(("bias", "mean"))
            value.copy_(1 + drawn / 4 if plain else drawn * (2 / value[0].numel() if value.ndim > 1 else 0.01) ** 0.5)
    pixels = torch.from_numpy(np.random.RandomState(0).randint(256, size=(1, 3, 45, 70)))
    with torch.no_grad():
        return model(pixels)[0, :, ::4, ::4].numpy()


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("name", ["tokens", "attention", "compact", "fpn"])
def test_larger_architectures_keep_their_keys_and_meaning(name):
    expected = np.load(STORED / "architectures" / f"{name}.npy")
    found = logits_for_named_weights(STORED / "architectures" / f"{name}.json")
    np.testing.assert_allclose(found, expected, atol=0.01 * expected.std((1, 2)).min())


def test_the_scale_that_compact_once_ignored_is_still_ignored(tmp_path):
    content = json.loads((STORED / "architectures/compact.json").read_text())
    content["model"]["scale"] = 0.5
    (tmp_path / "model.json").write_text(json.dumps(content))
    assert ModelConfig.in_folder(tmp_path).model.scale == 1


def test_a_painting_with_fingerprints_finds_its_images_under_other_names(tmp_path):
    stored = shutil.copytree(STORED.with_name("fingerprints1"), tmp_path / "stored")
    assert {name: mask.min() for name, mask in understood(stored / "painting")[1].items()} == {"a": 1, "b": 2}
    (stored / "images/a.png").rename(stored / "images/c.png")
    with Image.open(stored / "images/b.png") as image:
        image.copy().save(stored / "images/b.png", compress_level=0)
    assert {name: mask.min() for name, mask in understood(stored / "painting")[1].items()} == {"b": 2, "c": 1}


def test_a_painting_of_format_2_has_its_objects_and_its_history(tmp_path):
    stored = shutil.copytree(STORED.with_name("painting2"), tmp_path / "stored")
    result, masks = understood(stored / "painting")
    assert ([item.name for item in result.classes], result.objects) == (["background", "cell", "bead"], 5)
    np.testing.assert_array_equal(masks["a"], Image.open(stored / "labels.png"))
    client = Client(stored / "images", stored / "painting")
    objects, state = client.objects(), client.ask("GET /state", tab="first")
    client.server.http.should_exit = True
    np.testing.assert_array_equal(objects, Image.open(stored / "objects.png"))
    assert (state["undo"]["label"], state["redo"]["label"]) == ("renaming “class 3”", "a polygon")


def test_opening_a_painting_of_format_1_changes_no_stroke_and_offers_none_to_undo(stored_in_format_2):
    files = [Path("painted/painting/painting.json"), *Path("painted/painting/strokes").iterdir()]
    before = [path.read_bytes() for path in files]
    client = Client(Path("painted/images").absolute(), Path("painted/painting"))
    ink, objects, refusal = client.ink(), client.objects(), client.act("undo")
    client.server.http.should_exit = True
    np.testing.assert_array_equal(np.array([255, 0, 1, 255, 2])[ink], Image.open("painted/labels.png"))
    assert (objects.any(), refusal["detail"]) == (False, "Nothing to undo.")
    assert [path.read_bytes() for path in files] == before


def test_a_folder_of_predict_keeps_the_rows_of_an_image_that_is_gone(stored, tmp_path):
    out = shutil.copytree(STORED.with_name("tables1"), tmp_path / "out")
    names = ["areas.csv", "counts.csv", "objects.csv"]
    before = [(out / name).read_text() for name in names]
    maskwright.predict("finished", "data/test/images/s1n1.png", out=out)
    for name, rows in zip(names, before, strict=True):
        old, new = (list(csv.DictReader(text.splitlines())) for text in (rows, (out / name).read_text()))
        assert [{column: row[column] for column in old[0]} for row in new[: len(old)]] == old
        assert next(iter(new[len(old)].values())) == "s1n1.png"
    for name in ("coco/annotations.json", "cvat/annotations.xml", "label-studio/tasks.json"):
        assert all(image in (out / name).read_text() for image in ("gone.png", "s1n1.png"))


def test_a_run_of_format_3_goes_on_from_its_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format3"), tmp_path / "stored"))
    result = maskwright.check("data/spec.yaml")
    assert [(item.name, item.value) for item in result.classes] == [("ground", 0), ("pond", 3), ("hedge", 7)]
    resumed = maskwright.resume("unfinished")
    assert (resumed.resumed_from, resumed.steps, resumed.scores.miou > 0.8) == (36, 40, True)


@pytest.mark.parametrize("model", ["model", "model.onnx"])
def test_a_model_of_format_3_finds_its_objects_with_its_stored_post_processing(model):
    stored = STORED.with_name("format3") / "objects"
    expected, image = np.load(stored / "objects.npz")["numbers"], stored / "image.png"
    assert (maskwright.load(stored / model).objects(image) == expected).mean() > 0.999
    assert maskwright.load(stored / model, min_size=0).objects(image).max() > expected.max() > 1


@pytest.mark.parametrize("model", ["finished", "model.onnx"])
def test_a_model_of_overlapping_classes_gives_the_masks_of_its_thresholds(stored_in_format_3, model):
    stored_in_format_3("overlapping")
    expected = np.dstack([Image.open(f"masks/{name}/4.png") for name in ("across", "down")]) > 0
    found, at_a_half = (maskwright.load(model, threshold=one).predict("data/val/images/4.png") for one in (None, 0.5))
    assert expected.all(2).any()
    assert (found == expected).mean() > 0.999 > (at_a_half == expected).mean()


def test_a_run_of_overlapping_classes_and_its_folder_of_masks_score_as_they_did(stored_in_format_3):
    stored_in_format_3("overlapping")
    was = json.loads(Path("finished/scores.json").read_text())
    assert holds(Scores.load(Path("finished/scores.json")).model_dump(mode="json"), was)
    assert maskwright.compare("finished", "finished").miou == pytest.approx(was["miou"])
    assert maskwright.score("masks", "data/spec.yaml", split="val").miou == pytest.approx(was["miou"])
    assert list(Ledger(Path("masks")).masks()) == ["4.png", "5.png"]

    rows = Path("masks/images.csv").read_text().splitlines()
    maskwright.predict("finished", "data/train/images/0.png", out="masks", summary=True)
    assert set(rows) < set(Path("masks/images.csv").read_text().splitlines())


def test_a_run_of_overlapping_classes_goes_on_from_a_checkpoint_of_format_3(stored_in_format_3):
    stored_in_format_3("overlapping")
    resumed = maskwright.resume("unfinished")
    assert (resumed.resumed_from, resumed.scores.multi_label, resumed.scores.miou > 0.8) == (20, True, True)


def test_a_model_of_nested_regions_gives_its_label_map_and_its_spec_the_regions(stored_in_format_3):
    stored_in_format_3("regions")
    label_map, *by_region = maskwright.predict("model", "data/images/0.png", out="new").masks
    found, expected = (np.array(Image.open(path)) for path in (label_map, "mask.png"))
    assert (np.unique(expected).tolist(), (found == expected).mean() > 0.999) == ([0, 1, 2, 3], True)
    assert [path.parent.name for path in by_region] == ["kidney", "masses", "tumor"]
    labels = np.stack([Image.open(path) for path in Path("data/masks").iterdir()])
    pixels = [item.pixels for item in maskwright.check("data/spec.yaml").classes]
    assert pixels == [np.isin(labels, values).sum() for values in ([1, 2, 3], [2, 3], [2])]


def test_a_model_of_slides_predicts_at_its_microns_and_its_run_has_the_same_parts(stored_in_format_3):
    stored_in_format_3("slides")
    with open_raster(Path("data/a.svs")) as slide:
        assert for_model(slide, ModelConfig.in_folder(Path("finished/model"))).pixel_size[:2] == (0.5, 0.5)
    assert (maskwright.load("finished").predict("data/a.svs") == np.array(Image.open("mask.png"))).mean() > 0.999
    was, again = Scores.load(Path("finished/scores.json")), maskwright.evaluate("finished")
    assert [item.pixels for item in again.classes] == [item.pixels for item in was.classes]
    assert (again.parts, again.held_out, again.miou) == (was.parts, True, pytest.approx(was.miou, abs=0.005))


def test_a_checkpoint_of_the_kit_restores_that_its_targets_were_multi_label(stored_in_format_3):
    stored_in_format_3("kit")
    matrix, steps = kit.ConfusionMatrix(2, multi_label=True), kit.Steps(torch.nn.Conv1d(1, 2, 1), from_logits=True)
    kit.Checkpoints(".").restore({"matrix": matrix, "steps": steps})
    assert matrix.counts.tolist() == [[[0, 1], [0, 1]], [[0, 0], [1, 1]]]
    assert steps.predict(torch.ones(1, 1, 3)).prediction.shape == (1, 2, 3)


def test_a_paintings_record_of_its_predictions_still_names_what_was_skipped():
    written = WrittenMasks.load(STORED.with_name("format3") / "written_masks.json")
    assert written.skipped == {"images/b.png": "is empty."}


def test_the_summary_of_format_3_still_describes_its_training_images():
    stored = STORED.with_name("format3")
    config = ModelConfig.load(stored / "architectures/anomaly.json")
    images = sorted((stored / "data/train/images").iterdir())
    for path, expected in zip(images, config.training.descriptions, strict=True):
        pixels = np.array(Image.open(path))
        found = describe([Plane(lambda window, pixels=pixels: pixels[window.slices], pixels.shape[:2])], config)
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_the_seen_images_of_format_3_are_known_again():
    stored = STORED.with_name("format3")
    catalog = read_catalog(stored / "data/spec.yaml", DataOptions())
    seen = which_are_seen(catalog.samples, catalog, seen_by(stored).images)
    assert seen == [sample.split != "test" for sample in catalog.samples]


def test_a_plan_of_format_3_keeps_every_setting():
    stored = STORED.with_name("format3") / "plan.json"
    assert [bool(stage.unlabelled) for stage in Plan.load(stored).stages] == [False, True, True]
    assert holds(Plan.load(stored).model_dump(mode="json"), json.loads(stored.read_text()))


@pytest.mark.parametrize("name", ["timm", "conv", "anomaly"])
def test_architectures_of_format_3_keep_their_keys_and_meaning(name):
    stored = STORED.with_name("format3") / "architectures"
    expected = np.load(stored / f"{name}.npy")
    np.testing.assert_allclose(
        logits_for_named_weights(stored / f"{name}.json"), expected, atol=0.01 * expected.std((1, 2)).min()
    )


@pytest.mark.parametrize(("kinds", "objects"), [([], True), (["objects"], False)])
def test_a_run_of_format_2_whose_objects_flag_only_gave_a_warning_reads_its_masks_as_it_did(tmp_path, kinds, objects):
    stored = json.loads((STORED.with_name("format2") / "finished/data.json").read_text())
    stored["problems"] = [{"severity": "warning", "kind": kind, "message": "", "files": []} for kind in kinds]
    (tmp_path / "data.json").write_text(json.dumps(stored))
    assert DataRecord.load(tmp_path / "data.json").options.objects is objects
