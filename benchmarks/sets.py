"""The benchmark's data sets and splits, and running the product under a stopwatch."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import rasterio

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True)
class Set:
    title: str
    folder: str
    part: Callable[[Path], str | None]
    """Whether a file is for `train` or `test`, or for neither."""
    ignore: tuple[str, ...] = ()
    by_dice: bool = False
    own_splits: bool = False

    def link(self, data: Path, work: Path) -> tuple[Path, Path]:
        """The folder to train on, with the training files alone unless it has its own splits, and the test files."""
        source, target = data / self.folder, work / "data" / self.folder
        for path in source.rglob("*.*"):
            relative = path.relative_to(source)
            if (part := self.part(relative)) and not (link := target / part / relative).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
        return source if self.own_splits else target / "train", target / "test"

    @property
    def flags(self) -> list[str]:
        return [word for value in self.ignore for word in ("--ignore", value)]


def _side(is_test: bool) -> str:
    return "test" if is_test else "train"


SETS = {
    "camvid": Set("CamVid", "camvid", lambda path: _side(path.parts[0].startswith("test")), ("11",), own_splits=True),
    "dubai": Set("Dubai", "dubai-aerial", lambda path: _side(path.stem[-3:] in ("003", "007")), ("#9b9b9b", "#000000")),
    "chase": Set(
        "CHASE",
        "chase-db1",
        lambda path: None if "2ndHO" in path.name else _side(int(path.name[6:8]) > 10),
        by_dice=True,
    ),
    "isbi": Set("ISBI 2012", "isbi2012", lambda path: _side(int(path.stem) >= 24)),
}
MSCMRSEG = Set("MS-CMRSeg", "mscmrseg", lambda path: {"TestSet": "train", "val": "test"}.get(path.parts[0]))


def nuclei(data: Path) -> Set:
    every_fifth = sorted(path.name for path in (data / "dsb2018" / "stage1_train").iterdir())[4::5]
    return Set("Nuclei", "dsb2018", lambda path: _side(path.parts[1] in every_fifth) if len(path.parts) > 2 else None)


def hippocampus(data: Path) -> Set:
    every_fifth = sorted(path.name for path in (data / "hippocampus" / "images").iterdir())[4::5]
    return Set("Hippocampus", "hippocampus", lambda path: _side(path.name in every_fifth))


def magnetic_tile(data: Path) -> Set:
    """The last two fifths of each folder by number, which keeps most exposures of one part together."""
    tested = set()
    for folder in (data / "magnetic-tile").glob("MT_*"):
        stems = sorted((path.stem for path in folder.rglob("*.jpg")), key=lambda stem: int(stem.split("_")[-1]))
        tested.update(stems[int(0.6 * len(stems)) :])
    return Set("Magnetic tile", "magnetic-tile", lambda path: _side(path.stem in tested) if path.parts[1:] else None)


def stage_images(test: Path, folder: Path, *, flat: bool = False) -> Path:
    """Links to the test images alone."""
    for path in list(test.rglob("*.jpg")) or list(test.glob("image/*")) or list(test.rglob("images/*")):
        link = folder / (path.name if flat else path.relative_to(test))
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return folder


def timed(
    *arguments: object, cache: Path | None = None, source: Path | None = None, log: IO | None = None
) -> tuple[dict, float, float]:
    """A command's JSON result, its wall time in seconds and its peak memory in GB.

    Without `cache` it has a cold one. `source` is the `src` folder of another release to run, and `log` takes
    what it says.
    """
    with tempfile.TemporaryDirectory() as cold:
        environment = {**os.environ, "MASKWRIGHT_CACHE": str(cache or cold)}
        if source:
            environment["PYTHONPATH"] = str(source.resolve())
        command = [sys.executable, "-m", "maskwright", *map(str, arguments), "--json"]
        started = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    result = {} if "--help" in arguments else json.loads(printed)
    return result, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def write_geotiff(path: Path, pattern: np.ndarray, height: int, width: int) -> None:
    """A tiled GeoTIFF that repeats `pattern` [y, x, bands], and is never held whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 400000, 0, -0.5, 5000000)}
    layout = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer", "dtype": pattern.dtype}
    with (
        rasterio.Env(GDAL_CACHEMAX=32 << 20),
        rasterio.open(path, "w", "GTiff", width, height, pattern.shape[2], **place, **layout) as file,
    ):
        for top in range(0, height, len(pattern)):
            for left in range(0, width, pattern.shape[1]):
                part = pattern[: height - top, : width - left].transpose(2, 0, 1)
                file.write(part, window=((top, top + part.shape[1]), (left, left + part.shape[2])))
