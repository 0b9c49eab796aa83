"""`check`."""

import numpy as np
import rasterio
from helpers import UTM, blobs, cli, save, save_tiff, stripes, with_masks

import maskwright


def test_check_prints_its_findings_as_json_and_fails_on_errors(tmp_path, capsys):
    code, found, _ = cli(
        capsys, "check", with_masks(tmp_path, stripes((0, 1, 2, 255)), stripes((0, 1, 2, 255))), "--ignore", 2
    )
    assert code == 0
    assert found["pairs"] == 2
    assert found["ignored_pixels"] == 1024
    assert found["splits"] == {"train": 1, "val": 1}
    assert found["classes"][1] == {"name": "foreground", "value": 1, "pixels": 512}
    save(tmp_path / "masks" / "\x1b[2J.png", stripes())
    code, found, said = cli(capsys, "check", tmp_path)
    assert code == 2
    assert list(found["problems"][0]) == ["severity", "kind", "files", "message"]
    assert "\x1b" not in said


def test_no_band_of_a_class_colour_is_taken_for_no_data(tmp_path):
    colors = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 254]], np.uint8)
    for kind, array in zip(("images", "masks"), (blobs(0)[0], colors[blobs(0)[1]]), strict=True):
        save_tiff(tmp_path / "data" / kind / "a.tif", array, **UTM)
    maskwright.check(tmp_path / "data", write_masks=tmp_path / "out")
    with rasterio.open(tmp_path / "out" / "images" / "a.tif") as file:
        assert file.nodata == 253
        assert file.read_masks().all()
