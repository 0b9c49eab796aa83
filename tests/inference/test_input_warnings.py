"""The warning about images on another scale than the training images."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, save
from volume_files import volume_set

import maskwright
from maskwright.inference.input_warnings import ImageRange, ImageSample, print_warnings
from maskwright.schema.spec import Bands


def image_up_to(high, low=0, *, whole=False):
    values = np.random.default_rng(0).uniform(low, high, (64, 64, 3))
    return (values.round() if whole else values).astype(np.float32)


def warns(config, capsys, trained, images, *, format_1=False):
    trained = image_up_to(trained)
    config = config.replace(
        bands=Bands(count=3, dtype="float", chosen=(0, 1, 2)),
        mean=trained.mean((0, 1)).tolist(),
        std=trained.std((0, 1)).tolist(),
        value_range=None if format_1 else (float(trained.min()), float(trained.max())),
    )
    seen = []
    for pixels in images:
        sample = ImageSample(64 * 64)
        sample.add(pixels)
        if sample.values():
            seen.append(ImageRange(Path("a.tif"), sample.values()))
    capsys.readouterr()
    print_warnings(seen, config.migrated(1) if format_1 else config)
    return "warning" in capsys.readouterr().err


def with_hot_pixel(pixels):
    pixels[0, 0] = 65535
    return pixels


OTHER_SCALES = {
    "8 bits for fractions": (1, [image_up_to(255)]),
    "fractions for 8 bits": (255, [image_up_to(1)]),
    "fractions among 8 bits": (255, [image_up_to(255), image_up_to(1)]),
    "reflectance for its integers": (4000, [image_up_to(0.4)]),
    "16 bits for 12": (4095, [image_up_to(65535)]),
    "12 bits for 16": (65535, [image_up_to(4095)]),
    "8 bits for 12": (4095, [image_up_to(255)]),
    "many dim images of 12 bits for 16": (20000, [image_up_to(1250)] * 8),
    "decibels for power": (1, [image_up_to(-3, -25)]),
}
SAME_SCALE = {
    "alike": (255, [image_up_to(255)]),
    "dark": (255, [image_up_to(6)]),
    "nearly black": (255, [image_up_to(1, whole=True)]),
    "dark in 16 bits": (65535, [image_up_to(900, 100)]),
    "dark among others": (65535, [image_up_to(4000), image_up_to(50000)]),
    "water": (10000, [image_up_to(600)]),
    "blank": (255, [image_up_to(0), image_up_to(0.5, 0.5), np.full((64, 64, 3), np.nan, np.float32)]),
    "cloudy": (3000, [image_up_to(12000, 8000)]),
    "a hot pixel": (4095, [with_hot_pixel(image_up_to(4095))]),
}


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("kind", OTHER_SCALES)
def test_another_scale_is_noticed(config, capsys, kind, format_1):
    assert warns(config, capsys, *OTHER_SCALES[kind], format_1=format_1)


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("kind", SAME_SCALE)
def test_unusual_images_on_the_same_scale_are_no_alarm(config, capsys, kind, format_1):
    assert not warns(config, capsys, *SAME_SCALE[kind], format_1=format_1)


@pytest.mark.slow
def test_each_call_warns_once_with_a_file_and_both_ranges(tmp_path, capsys):
    for folder, divisor in (("fractions", 255), ("levels", 1)):
        for seed in range(3):
            image, labels = blobs(seed)
            image[:2], image[-2:] = 0, 255
            save(tmp_path / folder / "images" / f"{seed}.npy", image / np.float32(divisor))
            save(tmp_path / folder / "masks" / f"{seed}.png", labels)
    run = tmp_path / "run"
    maskwright.train(tmp_path / "fractions", out=run, model="tiny", steps=1, score=False)
    model = maskwright.load(run)
    calls = (
        lambda data: maskwright.predict(run, data / "images", out=tmp_path / f"out-{data.name}"),
        lambda data: maskwright.evaluate(run, data),
        lambda data: model.predict(data / "images" / "0.npy"),
    )
    for call in calls:
        capsys.readouterr()
        call(tmp_path / "levels")
        said = capsys.readouterr().err
        assert said.count("contains values") == 1
        assert "0.npy contains values from 0 to 255, but the model trained on 0 to 1." in said
        call(tmp_path / "fractions")
        assert "contains values" not in capsys.readouterr().err


@pytest.mark.parametrize(("winner", "is_named"), [(0, True), (1, False)])
def test_an_empty_mask_is_named_if_no_training_volume_was_empty(winner, is_named, tmp_path, capsys):
    volume_set(tmp_path / "scans")
    classes = len(maskwright.check(tmp_path / "scans").classes)
    module = torch.nn.Conv3d(1, classes, 1)
    module.weight.data.zero_()
    module.bias.data = 50.0 * (torch.arange(classes) == winner)
    run = maskwright.train(tmp_path / "scans", out=tmp_path / "run", steps=1, model=module)
    capsys.readouterr()
    maskwright.predict(run, tmp_path / "scans" / "images", out=tmp_path / "masks", module=module, summary=True)
    assert ("Nothing was found" in "".join(capsys.readouterr())) == is_named
    (*rows,), (sums,) = (
        csv.DictReader((tmp_path / "masks" / name).read_text("utf-8-sig").splitlines())
        for name in ("images.csv", "folders.csv")
    )
    assert {(row["flagged"], bool(row["class"]), float(row["confidence"]) > 0) for row in rows} == {
        ("", not is_named, not is_named)
    }
    assert (int(sums["nothing_found"]), "passed" in sums) == (len(rows) * is_named, False)
