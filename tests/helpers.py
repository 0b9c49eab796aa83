"""Generated data, and short ways to run the product on it."""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image
from safetensors.torch import load_file

import maskwright
from maskwright.cli import main
from maskwright.training.distributed.launcher import _free_port

ROOT = Path(__file__).parents[1]
COLORS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [0, 0, 200]], np.uint8)
UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 500000, 0, -2, 5000000)}
SMALL_BATCHES = {
    f"stages.{name}{suffix}.batch": batch for name, batch in (("head", 288), ("detail", 4)) for suffix in ("", "-refit")
}
"""For the default recipe on a few images, where it has all four stages."""


def save(path, array, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
        return path
    image = array if isinstance(array, Image.Image) else Image.fromarray(array)
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    image.save(path, **options)
    return path


def save_tiff(path, array, names=(), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.atleast_3d(array)
    height, width, count = array.shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with rasterio.open(path, "w", "GTiff", width, height, count, dtype=array.dtype, **options) as file:
            file.write(array.transpose(2, 0, 1))
            if names:
                file.descriptions = names
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = text if isinstance(text, str | bytes) else json.dumps(text)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def noise(seed=0, size=(32, 32), bands=3):
    return np.random.default_rng(seed).integers(256, size=(*size, bands), dtype=np.uint8)


def stripes(values=(0, 1, 2), size=(32, 32), dtype=np.uint8):
    """Upright stripes of about equal width."""
    return np.tile(
        np.array(values, dtype)[np.arange(size[1]) * len(values) // size[1]], (size[0], 1, *[1] * (np.ndim(values) - 1))
    )


def blobs(seed, size=(40, 48), classes=3):
    """An image whose colours tell its classes, and their indices."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(size, np.uint8)
    for index in range(1, classes):
        top, left = rng.integers(max(1, size[0] - 12)), (index - 1) * size[1] // classes + rng.integers(4)
        labels[top : top + 16, left : left + 14] = index
    paints = np.array([[200, 40, 40], [40, 40, 200], [40, 200, 40], [200, 200, 40]])
    return (paints[labels] + rng.normal(0, 15, (*size, 3))).clip(0, 255).astype(np.uint8), labels


def blob_set(folder, number=4, seed=0, values=(0, 1, 2), size=(40, 48)):
    for index in range(number):
        image, labels = blobs(100 * seed + index, size, len(values))
        save(folder / "images" / f"s{seed}n{index}.png", image)
        save(folder / "masks" / f"s{seed}n{index}.png", np.array(values, np.uint8)[labels])
    return folder


def with_masks(folder, *masks, suffix=".png", **options):
    """A set of noise images with these masks."""
    for index, mask in enumerate(masks):
        size = mask.size[::-1] if isinstance(mask, Image.Image) else mask.shape[:2]
        save(folder / "images" / f"{index}.png", noise(index, size))
        save(folder / "masks" / f"{index}{suffix}", mask, **options)
    return folder


def understood(folder, **options):
    """The result of `check`, and the masks that it writes, by relative path without suffix."""
    with tempfile.TemporaryDirectory() as out:
        result = maskwright.check(folder, write_masks=out, **options)
        files = sorted(path for path in Path(out).rglob("*") if path.is_file())
        return result, {path.relative_to(out).with_suffix("").as_posix(): np.array(Image.open(path)) for path in files}


def values_of(result):
    return [item.value for item in result.classes]


def problems(result, kind):
    return [problem for problem in result.problems if problem.kind == kind]


def named_set(folder, names, image=noise):
    for index, name in enumerate(names):
        save(folder / "images" / f"{name}.png", image(index))
        save(folder / "masks" / f"{name}.png", stripes())
    return folder


def cli(capsys, *arguments):
    """The exit code, the JSON result and what was said."""
    capsys.readouterr()
    code = main([*map(str, arguments), "--json"])
    printed = capsys.readouterr()
    assert "Traceback" not in printed.err
    return code, json.loads(printed.out), printed.err


def torchrun(processes, *arguments, rendezvous="c10d"):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--nnodes=1"]
    port = 0 if rendezvous == "c10d" else _free_port()
    command += [f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def stop_at(wanted):
    def sink(step, _):
        if step >= wanted:
            raise KeyboardInterrupt

    return sink


def same(first, second):
    return all(torch.equal(value, second[key]) for key, value in first.items())
