"""`export`, and using its file."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exports import untrained
from helpers import cli, write

import maskwright
from maskwright import MaskwrightError
from maskwright.onnx_export.graph import check_export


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
