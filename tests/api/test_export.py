"""`export`, and using its file."""

import json
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exports import untrained
from helpers import blobs, cli, write
from sharing import shared_fixture

import maskwright
from maskwright import MaskwrightError
from maskwright.inference.onnx_export import check_export, embed_config
from maskwright.inference.onnx_tiling import with_tiling
from maskwright.inference.predictor import Predictor

pytestmark = pytest.mark.lowest


@shared_fixture
def exported(folder, trained):
    return maskwright.export(trained[1], out=folder / "model.onnx").file


@shared_fixture
def one_tile(folder, trained):
    return maskwright.export(trained[1], out=folder / "plain.onnx", one_tile=True).file


def test_a_file_of_classes_that_overlap_says_how_to_decode_it(trained, config, one_tile, tmp_path, monkeypatch):
    def traced_already(model):
        embed_config(proto := onnx.load(one_tile), model.config)
        return proto

    monkeypatch.setattr("maskwright.api.export.to_onnx", traced_already)
    model, image = shutil.copytree(trained[1] / "model", tmp_path / "model"), blobs(0)[0]
    classes = config.classes.replace(table={}, combinations=((),))
    config.replace(classes=classes, thresholds=(0.02, 0.1, 0.9), temperature=2).save(model / "model.json")
    for name, flags in {"own": {}, "flags": {"threshold": 0.2, "min_size": 5}}.items():
        file = maskwright.export(model, out=tmp_path / f"{name}.onnx", **flags).file
        session = onnxruntime.InferenceSession(file)
        (logits,) = session.run(None, {"pixels": image.transpose(2, 0, 1)[None].astype(np.float32)})
        least = json.loads(session.get_modelmeta().custom_metadata_map["logit_thresholds"])
        assert "logit_thresholds" in session.get_modelmeta().description
        expected = maskwright.load(model, threshold=flags.get("threshold")).predict(image)
        np.testing.assert_array_equal(logits[0].transpose(1, 2, 0) >= least, expected)
        np.testing.assert_array_equal(
            maskwright.load(file).predict(image), maskwright.load(model, **flags).predict(image)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("tile", "overlap"), [(48, 8), (32, 0), (40, 29)])
def test_the_graph_tiles_and_blends_as_predict_does(trained, one_tile, tile, overlap):
    model = maskwright.load(trained[1]).module
    model.respecify(model.config.model.replace(tile=tile, overlap=overlap))
    predictor = Predictor.of(model, torch.device("cpu"), "fp32")
    plain = onnx.load(one_tile)
    assert "Loop" not in {node.op_type for node in plain.graph.node}
    tiled = with_tiling(plain, model.config.model)
    onnx.checker.check_model(tiled)
    session, rng = onnxruntime.InferenceSession(tiled.SerializeToString()), np.random.default_rng(0)
    for size in [(3, 5), (tile, tile + 1), *rng.integers(20, 130, (4, 2)).tolist()]:
        pixels = rng.uniform(0, 255, (2, *size, 3)).astype(np.float32)
        (logits,) = session.run(None, {"pixels": pixels.transpose(0, 3, 1, 2)})
        for part in predictor.blend(lambda window, image=pixels[1]: image[window.slices], size):
            np.testing.assert_allclose(logits[1][:, *part.window.slices], part.logits(), atol=2e-4)


@pytest.mark.slow
def test_a_graph_that_does_not_tile_is_caught_on_a_real_image(trained, one_tile, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.api.export.to_onnx", lambda _: onnx.load(one_tile))
    monkeypatch.setattr(
        "maskwright.api.export.with_tiling",
        lambda plain, spec: with_tiling(plain, spec.replace(tile=16, overlap=0)),
    )
    with pytest.raises(MaskwrightError, match=r"On .*\.png, the file agrees with `predict` on only"):
        maskwright.export(trained[1], out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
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
    config = json.loads(session.get_modelmeta().custom_metadata_map["maskwright"])
    assert [item["value"] for item in config["classes"]["items"]] == [0, 3, 7]


def test_an_export_that_differs_is_caught(exported):
    with pytest.raises(MaskwrightError, match="differs from PyTorch"):
        check_export(untrained("tiny"), exported.read_bytes())


@pytest.mark.slow
def test_int8_says_what_it_costs(trained, exported, one_tile, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.api.export.to_onnx", lambda _: onnx.load(one_tile))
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


def test_a_file_of_nested_regions_says_which_lie_in_which(config, one_tile):
    classes = config.classes.replace(table={}, combinations=((), (0,), (0, 1), (0, 2)), nested=True)
    classes = classes.replace(items=[item.replace(value=at) for at, item in enumerate(classes.items, 1)])
    embed_config(proto := onnx.load(one_tile), config.replace(classes=classes))
    assert json.loads({one.key: one.value for one in proto.metadata_props}["nested_classes"]) == [[1, 0], [2, 0]]
