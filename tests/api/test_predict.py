"""`predict`: its masks, and the files that it must not replace."""

import numpy as np
import pytest
import rasterio
from helpers import COLORS, UTM, blobs, cli, noise, save, save_tiff, stripes, write
from PIL import Image
from rasterio.control import GroundControlPoint

import maskwright
from maskwright import MaskwrightError

TURNED = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0.3, 500000, 0.2, -3, 5000000)}


@pytest.mark.slow
@pytest.mark.lowest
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


def test_predict_keeps_paths_names_bad_files_and_replaces_only_its_own(trained, tmp_path, capsys):
    run, images, out = trained[1], tmp_path / "images", tmp_path / "out"
    for name in ("a/1.jpg", "b/1.png"):
        save(images / name, noise())
    broken = write(images / "a" / "0.png", "not a picture")
    code, _, said = cli(capsys, "predict", run, images, "--out", out)
    assert code == 2
    assert str(broken) in said
    assert (out / "a" / "1.png").exists()
    broken.unlink()
    save(images / "b" / "1.png", noise(size=(9, 9)))
    assert cli(capsys, "predict", run, images, "--out", out)[1]["skipped"] == 1
    assert Image.open(out / "b" / "1.png").size == (9, 9)
    labels = write(tmp_path / "labels" / "1.png", "precious")
    assert cli(capsys, "predict", run, images / "b", "--out", labels.parent)[0] == 2
    assert cli(capsys, "predict", run, images / "b", "--out", images / "b", "--overwrite")[0] == 2
    assert labels.read_text() == "precious"
    assert Image.open(images / "b" / "1.png").mode == "RGB"


def test_predict_keeps_a_corrected_mask_and_inputs_under_its_folder(trained, tmp_path):
    image = save(tmp_path / "images" / "0.png", noise())
    corrected = save(maskwright.predict(trained[1], image, out=tmp_path / "out").masks[0], stripes())
    with pytest.raises(MaskwrightError, match="was changed"):
        maskwright.predict(trained[1], save(image, noise(1)), out=tmp_path / "out")
    inner = save(tmp_path / "images" / "a" / "0.png", noise())
    with pytest.raises(MaskwrightError, match="is an input"):
        maskwright.predict(trained[1], image.parent, out=inner.parent, overwrite=True)
    assert np.array_equal(Image.open(corrected), stripes())
    assert Image.open(inner).mode == "RGB"


def test_masks_keep_their_place_and_no_data_is_no_class(trained, tmp_path):
    image = blobs(1, (65, 97))[0].clip(min=1)
    image[:4] = 0
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in ((0, 0), (60, 0), (0, 90))]
    save_tiff(tmp_path / "in" / "tiff.tif", image, nodata=0, **TURNED)
    save_tiff(tmp_path / "in" / "points.tif", image, gcps=points, crs="EPSG:4326")
    save(tmp_path / "in" / "plain.jpg", image)
    with rasterio.open(tmp_path / "in" / "jp2.jp2", "w", "JP2OpenJPEG", 97, 65, 3, dtype="uint8", **TURNED) as file:
        file.write(image.transpose(2, 0, 1))
    masks = maskwright.predict(trained[1], tmp_path / "in", out=tmp_path / "out").masks
    assert [path.name for path in masks] == ["jp2.tif", "plain.png", "points.tif", "tiff.tif"]
    with rasterio.open(masks[2]) as file:
        assert [(p.row, p.x) for p in file.gcps[0]] == [(p.row, p.x) for p in points]
    for path in (masks[0], masks[3]):
        with rasterio.open(path) as file:
            assert file.shape == (65, 97)
            assert file.crs == TURNED["crs"]
            assert file.transform.almost_equals(TURNED["transform"])
            assert file.profile["tiled"] is True
            assert file.compression.name == "deflate"
            assert file.colormap(1)[3] != file.colormap(1)[7]
            values, nodata = file.read(1), file.nodata
    assert nodata not in (0, 3, 7)
    assert (values[:4] == nodata).all()
    assert set(np.unique(values[4:])) == {0, 3, 7}


def test_a_mask_band_is_no_data_and_odd_places_survive(trained, tmp_path):
    image, pole = blobs(1, (64, 64))[0], "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +datum=WGS84"
    with rasterio.open(save_tiff(tmp_path / "in" / "a.tif", image, **UTM), "r+") as file:
        file.write_mask(np.arange(64 * 64).reshape(64, 64) < 1000)
    save_tiff(tmp_path / "in" / "b.tif", image, crs=pole, transform=rasterio.Affine(0.1, 0, 0, 0, -0.1, 5))
    save_tiff(tmp_path / "in" / "c.tif", image, crs="IAU_2015:49910", transform=UTM["transform"])  # On Mars.
    masks = maskwright.predict(trained[1], tmp_path / "in", out=tmp_path / "out", areas=True).masks
    with rasterio.open(masks[0]) as first, rasterio.open(masks[1]) as second:
        assert first.read(1, masked=True).count() == 1000
        assert "ob_tran" in second.crs.to_wkt()
    assert (tmp_path / "out" / "areas.csv").read_text().splitlines()[-1].endswith(",")
