"""`load`, and predicting in Python."""

import json
import shutil

import numpy as np
import pytest
from helpers import blob_set, save_tiff, write
from PIL import Image

import maskwright
from maskwright import MaskwrightError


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


def test_a_newer_format_is_refused_by_name(trained, tmp_path):
    config = shutil.copytree(trained[1] / "model", tmp_path / "model") / "model.json"
    write(config, json.loads(config.read_text()) | {"format": 99})
    with pytest.raises(MaskwrightError, match=r"model.json: has format 99.*Upgrade"):
        maskwright.load(tmp_path)


@pytest.mark.slow
def test_deep_images_get_one_mask_from_a_file_and_from_an_array(tmp_path):
    for path in list((blob_set(tmp_path / "data", 3) / "images").iterdir()):
        image = np.array(Image.open(path)).astype(np.uint16) * 40
        path.unlink()
        path = save_tiff(path.with_suffix(".tif"), image)
    model = maskwright.load(
        maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=30, score=False)
    )
    np.testing.assert_array_equal(model.predict(path), model.predict(image))
    assert len(np.unique(model.predict(image))) == 3
