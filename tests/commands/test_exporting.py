"""`export` and `distill`."""

import json
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exports import untrained
from helpers import blob_set, blobs, cli, same, save, weights, write
from torch import nn

import maskwright
from maskwright import MaskwrightError, kit
from maskwright.models.portable import portable
from maskwright.onnx_export.graph import check_export, to_onnx
from maskwright.training import loop
from maskwright.training.teaching import soft_loss


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return maskwright.export(trained[1], out=tmp_path_factory.mktemp("onnx") / "model.onnx").file


def test_the_file_alone_predicts_and_scores_like_the_run(trained, exported, tmp_path, capsys):
    data, run = trained
    scores = cli(capsys, "evaluate", exported, data, "--split", "test")[1]
    assert np.abs(np.subtract(scores["confusion"], maskwright.evaluate(run).confusion)).sum() <= 2
    maskwright.predict(exported, data / "test" / "images", out=tmp_path)
    assert np.array_equal(maskwright.score(tmp_path, data / "test").confusion, scores["confusion"])
    assert b"site-packages" not in exported.read_bytes()


def test_plain_onnx_runtime_gives_the_same_logits_at_any_size(trained, exported):
    session, module = onnxruntime.InferenceSession(exported), maskwright.load(trained[1]).module
    for shape in ((2, 3, 96, 160), (1, 3, 65, 97), (1, 3, 1, 1)):
        pixels = torch.rand(shape) * 255
        np.testing.assert_allclose(session.run(None, {"pixels": pixels.numpy()})[0], module(pixels).detach(), atol=1e-4)
    card = json.loads(session.get_modelmeta().custom_metadata_map["maskwright"])
    assert [item["value"] for item in card["classes"]["items"]] == [0, 3, 7]


@pytest.mark.parametrize(("name", "changes"), [("pspnet", {}), ("dinov2-small", {"encoder": "vit-256", "scale": 0.59})])
def test_pooling_and_transformers_export_with_free_sizes(name, changes):
    model = untrained(name, **changes)
    agreement, difference = check_export(model, to_onnx(model).SerializeToString())
    assert (agreement >= 0.999, difference < 1e-4) == (True, True)


@pytest.mark.parametrize("scale", [0.25, 1.0, 1.41])
def test_the_portable_encoder_equals_timms(scale):
    model, pixels = untrained("vit-256", scale=scale), torch.randn(1, 3, 75, 131)
    with torch.no_grad():
        torch.testing.assert_close(portable(model).encoder(pixels), model.encoder(pixels), atol=1e-4, rtol=1e-4)


def test_an_export_that_differs_is_caught(exported):
    with pytest.raises(MaskwrightError, match="differs from PyTorch"):
        check_export(untrained("tiny"), exported.read_bytes())


def test_int8_says_what_it_costs(trained, exported, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.workflows.export.to_onnx", lambda _: onnx.load(exported))
    result = maskwright.export(trained[1], out=tmp_path / "small.onnx", int8=True)
    assert result.file.stat().st_size < 0.5 * exported.stat().st_size
    assert result.int8.miou_int8 == maskwright.evaluate(result.file, trained[0], split="val").miou
    assert result.int8.miou_int8 == pytest.approx(result.int8.miou_float, abs=0.03)


def test_mistakes_with_onnx_files_are_explained(trained, exported, tmp_path, monkeypatch):
    with pytest.raises(MaskwrightError, match="--overwrite"):
        maskwright.export(trained[1], out=exported)
    with pytest.raises(MaskwrightError, match="is damaged, or is not from"):
        maskwright.load(write(tmp_path / "other.onnx", "nonsense"))
    with pytest.raises(MaskwrightError, match="Name the data's folder"):
        maskwright.evaluate(exported)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MaskwrightError, match=r"pip install .*\[onnx\]"):
        maskwright.load(exported)


def test_a_student_learns_from_its_teacher_what_no_label_shows(trained, tmp_path, capsys, monkeypatch):
    for seed in range(3):
        save(tmp_path / "new" / f"{seed}.png", blobs(900 + seed)[0])
    shutil.copy(next((trained[0] / "test" / "images").iterdir()), tmp_path / "new")
    monkeypatch.setattr("maskwright.training.stage.default_loss", lambda *_: (lambda *_: 0, None))
    code, result, said = cli(capsys, "distill", trained[1], tmp_path / "new", "--out", tmp_path / "run", "--steps", 60)
    assert (code, result["scores"]["miou"] > 0.7, result["scores"]["held_out"]) == (0, True, True)
    assert all(text in said for text in ("Left out 1 image", "3 of 3 unlabelled"))
    assert maskwright.evaluate(tmp_path / "run", split="all").images == 11


def test_distilling_goes_on_exactly_without_its_teacher(trained, tmp_path, monkeypatch):
    teacher, new = shutil.copytree(trained[1], tmp_path / "teacher"), blob_set(tmp_path / "new", 2, seed=8) / "images"
    maskwright.distill(teacher, new, out=tmp_path / "whole", steps=4, model="compact", score=False)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "validate", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            maskwright.distill(teacher, new, out=tmp_path / "broken", steps=4, model="compact")
    shutil.rmtree(teacher)
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "cold"))
    maskwright.resume(tmp_path / "broken", score=False)
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))


def test_the_soft_loss_is_cross_entropy_where_the_teacher_has_answered():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(-1, 3, (2, 4, 4))
    answer = 255 * nn.functional.one_hot(labels + 1, 4)[..., 1:].permute(0, 3, 1, 2)
    doubled = logits.repeat_interleave(2, 2).repeat_interleave(2, 3)
    torch.testing.assert_close(soft_loss(doubled, answer), kit.cross_entropy(logits, labels, ignore_index=-1))
