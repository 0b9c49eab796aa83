"""How fast batches are made: the host's own work for a resident set, and a set ten times the disk cache beside a commit.

    python benchmarks/feeding.py COMMIT

The targets are 12,000 crops of 128 pixels a second from one core, and ten times the commit's rate beyond the cache.
Run it with nothing else on the machine.
"""

import argparse
import os
import re
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from gpu import write_mosaics
from scoreboard import processor, unpack
from sets import timed
from torch.utils._python_dispatch import TorchDispatchMode

from maskwright.data.reading import read_catalog
from maskwright.models.families import PRESETS
from maskwright.planning.profile import model_config_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Augment, Stage
from maskwright.support.cache import ArrayCache
from maskwright.training import sampler
from maskwright.training.resampling import Grid
from maskwright.training.store import PixelStore
from maskwright.training.stream import pixel_sources

CROP = 128
LAUNCH_SECONDS = 20e-6
"""Allowed for each kernel or copy, beyond torch's dispatch."""
IMAGES, TILES = 900, 5
CACHE_GB = IMAGES * (192 * TILES) ** 2 * 5 / 10 / 1e9
"""A decoded pixel takes 5 bytes with its label."""


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, _, given=(), options=None):
        self.count += not operation.is_view or operation is torch.ops.aten.lift_fresh.default  # That is an upload.
        return operation(*given, **options or {})


def resident(data: Path) -> None:
    """For the host's share, crops are drawn at their size but cut at 2 x 2 pixels. That takes the same calls."""
    torch.set_num_threads(1)
    catalog = read_catalog(data, DataOptions())
    store, config = PixelStore(catalog, ArrayCache()), model_config_of(catalog, PRESETS["tiny"])

    def seconds_per_crop(batch: int, crops: int, *, as_on_a_gpu: bool, counting: Launches | None = None) -> float:
        stage = Stage(name="detail", kind="detail", steps=1, batch=batch, crop=CROP, rate=1)
        sources = pixel_sources(catalog.samples, store)
        made = sampler.CropSampler(sources, store, config, Augment(turn=True), stage, (0,), torch.device("cpu"))
        made.steps_cut = made.steps_drawn if as_on_a_gpu else 1
        small = mock.patch.object(sampler, "Grid", lambda *given: Grid(*given[:3], (2, 2), given[4]))
        with small if as_on_a_gpu else nullcontext():
            batches = made.batches(range(1 + crops // batch))
            next(batches)
            with counting or nullcontext():
                started = time.perf_counter()
                made_crops = sum(map(len, batches))
                return (time.perf_counter() - started) / made_crops

    print("| Batch | The host's work, crops/s | With launches | One core cutting too |\n|---|---|---|---|")
    for batch in (8, 32, 96):
        launches, crops = Launches(), 96 * 200
        seconds_per_crop(batch, crops, as_on_a_gpu=True, counting=launches)
        host, whole = seconds_per_crop(batch, crops, as_on_a_gpu=True), seconds_per_crop(batch, 1920, as_on_a_gpu=False)
        with_launches = host + LAUNCH_SECONDS * launches.count / crops
        print(f"| {batch} | {1 / host:,.0f} | {1 / with_launches:,.0f} | {1 / whole:,.0f} |", flush=True)


def streamed(data: Path, commit: str, work: Path) -> None:
    """From `--profile`, with no workers. Each side takes enough steps to load some dozens of images."""
    unpack(commit, work)
    os.environ["MASKWRIGHT_CACHE_GB"] = str(CACHE_GB)
    print(
        f"\n| {IMAGES} images, and a cache of {CACHE_GB:.2f} GB | Crops/s | Set-up | Peak memory |\n|---|---|---|---|"
    )
    for title, source, steps in ((commit, work / "src", 30), ("Working tree", None, 400)):
        flags = "--model", "tiny", "--steps", steps, "--set", f"stages.detail.crop={CROP}", "--no-score", "--profile"
        with (work / "log.txt").open("w+") as log:
            result, _, memory = timed("train", data, "--out", work / str(steps), *flags, source=source, log=log)
            log.seek(0)
            setup, waiting = re.search(
                r"after (\S+) s of set-up.*\s+waiting for batches\s+(\S+) ms", log.read()
            ).groups()
        crops = result["plan"]["stages"][0]["batch"]
        print(f"| {title} | {1000 * crops / float(waiting):,.0f} | {setup} s | {memory:.1f} GB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?", help="without one, only the resident set is timed")
    commit = parser.parse_args().commit
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ["MASKWRIGHT_CACHE"] = str(work / "cache")
        resident(write_mosaics(work / "small", range(30), 3))
        if commit:
            streamed(write_mosaics(work / "large", range(IMAGES), TILES), commit, work)
    print(f"\n{processor()}")
