"""The commands, through the command line."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import COLORS, blob_set, blobs, cli, noise, save, stripes, with_masks, write
from PIL import Image
from sklearn.metrics import confusion_matrix

import maskwright
from maskwright import MaskwrightError
from maskwright.models import hub, segmenter


def test_evaluate_score_and_scikit_learn_agree_count_for_count(trained, tmp_path, capsys):
    data, run = trained
    assert cli(capsys, "predict", run, data / "test" / "images", "--out", tmp_path)[0] == 0
    evaluated = cli(capsys, "evaluate", run, "--split", "test")[1]
    true, predicted = (
        np.stack([Image.open(p) for p in sorted(f.glob("*.png"))]).ravel() for f in (data / "test" / "masks", tmp_path)
    )
    assert evaluated["confusion"] == confusion_matrix(true, predicted).tolist()
    assert (evaluated["miou"] > 0.8, evaluated["held_out"]) == (True, True)
    assert json.loads((run / "scores.json").read_text()) == {"format": 1, **evaluated}
    for truth in ([data / "test" / "masks"], [data / "test"], [data, "--split", "test"]):
        scored = cli(capsys, "score", tmp_path, *truth)[1]
        assert [scored[key] for key in ("confusion", "classes", "images")] == [
            evaluated[key] for key in ("confusion", "classes", "images")
        ]


def test_a_run_has_its_files_and_scores_on_training_images_say_so(trained, capsys):
    data, run = trained
    assert {"plan.json", "log.txt", "metrics.jsonl", "tensorboard", "model"} <= {path.name for path in run.iterdir()}
    assert (run / "checkpoints" / "best.pt").exists()
    assert all(text in (run / "log.txt").read_text() for text in ("Command:", "Plan:", "Saved", "mean Dice"))
    scores = cli(capsys, "evaluate", run, data)[1]
    assert (scores["images"], scores["held_out"]) == (11, False)


def test_the_model_folder_alone_predicts_the_same_from_every_kind_of_input(trained, tmp_path):
    data, run = trained
    path = next((data / "val" / "images").iterdir())
    model = maskwright.load(shutil.copytree(run / "model", tmp_path / "elsewhere"))
    written = np.array(Image.open(maskwright.predict(run, path, out=tmp_path / "out").masks[0]))
    for image in (path, str(path), Image.open(path), np.array(Image.open(path))):
        np.testing.assert_array_equal(model.predict(image), written)
    np.testing.assert_array_equal(np.array([0, 3, 7])[model.predict(path, indices=True)], written)
    with pytest.raises(MaskwrightError, match="float values where uint8"):
        model.predict(np.array(Image.open(path)) / 255)


@pytest.mark.parametrize("form", ["binary", "colour", "palette"])
def test_masks_come_back_in_the_datas_own_encoding(tmp_path, form):
    for index in range(3):
        image, labels = blobs(index, classes=2)
        save(tmp_path / "data" / "images" / f"{index}.png", image)
        mask = {"binary": labels * 255, "colour": COLORS[labels], "palette": labels}[form]
        truth = Image.open(
            save(tmp_path / "data" / "masks" / f"{index}.png", mask, COLORS if form == "palette" else None)
        )
    maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=40, score=False)
    written = Image.open(
        maskwright.predict(tmp_path / "run", tmp_path / "data" / "images", out=tmp_path / "out").masks[-1]
    )
    assert written.mode == truth.mode
    assert np.equal(written.convert("RGB"), truth.convert("RGB")).all(2).mean() > 0.95


def test_a_one_pixel_line_is_scored_at_its_own_size_by_a_coarse_model(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, 30] = 1
    data, run = with_masks(tmp_path / "data", mask), tmp_path / "run"
    scores = maskwright.train(data, out=run, model="dinov2-small", steps=2, set={"model.scale": 0.25}).scores
    assert np.sum(scores.confusion, 1).tolist() == [4096 - 64, 64]
    maskwright.predict(run, data / "images", out=tmp_path / "out")
    assert maskwright.score(tmp_path / "out", data / "masks").confusion == scores.confusion


def test_predict_keeps_paths_names_bad_files_and_replaces_only_its_own(trained, tmp_path, capsys):
    run, images, out = trained[1], tmp_path / "images", tmp_path / "out"
    for name in ("a/1.jpg", "b/1.png"):
        save(images / name, noise())
    broken = write(images / "a" / "0.png", "not a picture")
    code, _, said = cli(capsys, "predict", run, images, "--out", out)
    assert (code, str(broken) in said, (out / "a" / "1.png").exists()) == (2, True, True)
    broken.unlink()
    save(images / "b" / "1.png", noise(size=(9, 9)))
    assert cli(capsys, "predict", run, images, "--out", out)[1]["skipped"] == 1
    assert Image.open(out / "b" / "1.png").size == (9, 9)
    labels = write(tmp_path / "labels" / "1.png", "precious")
    assert cli(capsys, "predict", run, images / "b", "--out", labels.parent)[0] == 2
    assert cli(capsys, "predict", run, images / "b", "--out", images / "b", "--overwrite")[0] == 2
    assert (labels.read_text(), Image.open(images / "b" / "1.png").mode) == ("precious", "RGB")


def test_score_counts_stray_classes_and_misses_and_skips_nothing_silently(tmp_path):
    for name, truth, guess in (("a", (0, 1, 255, 1), (0, 255, 1, 2)), ("b", (0, 0, 1, 1), (0, 0, 1, 1))):
        save(tmp_path / "true" / f"{name}_mask.png", stripes(truth, (1, 4)))
        save(tmp_path / "guess" / f"{name}_pred.png", stripes(guess, (1, 4)))
    scores = maskwright.score(tmp_path / "guess", tmp_path / "true")
    assert ([item.iou for item in scores.classes], scores.unpredicted) == ([1.0, 0.5, 0.0], (0, 1, 0))
    save(tmp_path / "true" / "c_mask.png", stripes((0, 1), (1, 4)))
    with pytest.raises(MaskwrightError, match=r"no prediction.*c_mask"):
        maskwright.score(tmp_path / "guess", tmp_path / "true")
    save(tmp_path / "guess" / "c_pred.png", stripes((0, 1), (2, 8)))
    with pytest.raises(MaskwrightError, match="is 2x8"):
        maskwright.score(tmp_path / "guess", tmp_path / "true")
    assert maskwright.score(tmp_path / "guess", tmp_path / "true", skip_bad=True).images == 2


@pytest.mark.parametrize(("truth", "guess"), [((0, 1), (0, 255)), ((0, 255), (0, 1))])
def test_score_matches_the_two_ways_to_write_an_object(tmp_path, truth, guess):
    paths = [save(tmp_path / name / "a.png", stripes(values)) for name, values in (("guess", guess), ("true", truth))]
    assert maskwright.score(*(path.parent for path in paths)).miou == maskwright.score(*paths).miou == 1


def test_evaluate_refuses_unknown_values_and_a_class_absent_everywhere_is_null(trained, tmp_path, capsys):
    run = trained[1]
    data = blob_set(tmp_path / "new", 1, seed=9, values=(0, 3, 5))
    code, _, said = cli(capsys, "evaluate", run, data)
    assert (code, "no known class: 5" in said) == (2, True)
    assert cli(capsys, "evaluate", run, data, "--ignore", 5)[1]["classes"][2]["iou"] is None


def test_evaluate_refuses_classes_in_another_order(tmp_path):
    write(blob_set(tmp_path / "data", 2) / "classes.txt", "a\nb\nc")
    maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=1, score=False)
    write(blob_set(tmp_path / "other", 2) / "classes.txt", "a\nc\nb")
    with pytest.raises(MaskwrightError, match="calls 1 'c', but the model calls it 'b'"):
        maskwright.evaluate(tmp_path / "run", tmp_path / "other")


def test_embed_writes_the_label_under_each_feature(trained, tmp_path, capsys):
    data, run = trained
    result = cli(capsys, "embed", run, data, "--out", tmp_path / "f.npz", "--probe", "--points", 100)[1]
    stored = dict(np.load(tmp_path / "f.npz"))
    assert stored["features"].shape == (1100, result["width"])
    assert (result["probe"]["split"], result["probe"]["accuracy"] > 0.9) == ("test", True)
    for name, label, (row, column) in list(zip(stored["files"], stored["labels"], stored["positions"], strict=True))[
        ::20
    ]:
        assert np.array(Image.open(data / name.replace("images", "masks")))[row, column] == (0, 3, 7)[label]


def test_check_prints_its_findings_as_json_and_fails_on_errors(tmp_path, capsys):
    code, found, _ = cli(
        capsys, "check", with_masks(tmp_path, stripes((0, 1, 2, 255)), stripes((0, 1, 2, 255))), "--ignore", 2
    )
    assert (code, found["pairs"], found["ignored_pixels"], found["splits"]) == (0, 2, 1024, {"train": 1, "val": 1})
    assert found["classes"][1] == {"name": "foreground", "value": 1, "pixels": 512}
    save(tmp_path / "masks" / "\x1b[2J.png", stripes())
    code, found, said = cli(capsys, "check", tmp_path)
    assert (code, list(found["problems"][0]), "\x1b" in said) == (2, ["severity", "kind", "files", "message"], False)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("train nowhere --out OUT", "does not exist"),
        ("train DATA", "--out"),
        ("train DATA --out OUT --time 5", "90s"),
        ("train DATA --out OUT --time 5m --steps 3", "only one"),
        ("train DATA --out OUT --steps 1 --model big", "tiny"),
        ("train DATA --out OUT --steps 1 --set speed=9", "choices"),
        ("train DATA --out OUT --steps 1 --device abacus", "cuda"),
        ("train DATA --out OUT --steps 1 --seed -1", "seed"),
        ("train DATA --out OUT --epochs 3", "--help"),
        ("check DATA --masks nothing", "matches no file"),
        ("evaluate DATA", "not a run"),
        ("evaluate RUN --split holdout", "train, val, test"),
        ("predict RUN nowhere.png --out OUT", "does not exist"),
    ],
)
def test_a_mistake_gets_exit_code_2_and_a_remedy(trained, tmp_path, capsys, arguments, remedy):
    places = {"DATA": trained[0], "RUN": trained[1], "OUT": tmp_path / "out"}
    code, result, said = cli(capsys, *(places.get(word, word) for word in arguments.split()))
    assert (code, remedy in said, remedy in result["error"], (tmp_path / "out").exists()) == (2, True, True, False)


def test_a_newer_format_is_refused_by_name(trained, tmp_path):
    card = shutil.copytree(trained[1] / "model", tmp_path / "model") / "model.json"
    write(card, json.loads(card.read_text()) | {"format": 2})
    with pytest.raises(MaskwrightError, match=r"model.json: has format 2.*Upgrade"):
        maskwright.load(tmp_path)


def test_help_and_check_load_no_torch(trained):
    program = f"import sys; from maskwright.cli import main; assert main(['check', {str(trained[0])!r}]) == 0"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True)


def test_the_demo_falls_back_to_the_tiny_model_without_a_network(tmp_path, capsys, monkeypatch):
    import huggingface_hub

    def offline(*_):
        raise ConnectionError

    for module in (hub, segmenter):
        monkeypatch.setattr(module, "cached_weights", lambda _: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    code, result, said = cli(capsys, "demo", "--out", tmp_path, "--time", "8s")
    assert (code, result["plan"]["model"]["encoder"], result["scores"]["images"]) == (0, None, 12)
    assert all(text in said for text in ("falls back to --model tiny", "synthetic"))
    assert len(list(tmp_path.glob("predicted/*.png"))) == 12


def test_a_class_ignored_only_in_evaluation_has_no_score(trained, tmp_path):
    data, run = trained
    maskwright.predict(run, data / "test" / "images", out=tmp_path)
    evaluated = maskwright.evaluate(run, ignore=3)
    assert evaluated.classes[1].iou is None
    assert evaluated.miou == maskwright.score(tmp_path, data / "test", ignore=3).miou


def test_predict_keeps_a_corrected_mask_and_inputs_under_its_folder(trained, tmp_path):
    image = save(tmp_path / "images" / "0.png", noise())
    corrected = save(maskwright.predict(trained[1], image, out=tmp_path / "out").masks[0], stripes())
    with pytest.raises(MaskwrightError, match="was changed"):
        maskwright.predict(trained[1], save(image, noise(1)), out=tmp_path / "out")
    inner = save(tmp_path / "images" / "a" / "0.png", noise())
    with pytest.raises(MaskwrightError, match="is an input"):
        maskwright.predict(trained[1], image.parent, out=inner.parent, overwrite=True)
    assert (np.array_equal(Image.open(corrected), stripes()), Image.open(inner).mode) == (True, "RGB")
