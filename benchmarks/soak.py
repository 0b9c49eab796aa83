"""Memory and open files of training and its two loader workers, over 5,000 steps on 300 GeoTIFFs.

python benchmarks/soak.py
"""

import tempfile
from pathlib import Path

import numpy as np
import psutil
from sets import write_geotiff

import maskwright
from maskwright.api.demo import scene


def soak(work: Path, images: int, steps: int) -> dict[int, tuple[float, int]]:
    """By step: megabytes of proportional set size, and open files, summed over the processes."""
    for seed in range(images):
        for kind, array in zip(("images", "masks"), scene(seed), strict=True):
            write_geotiff(work / "data" / kind / f"{seed}.tif", np.atleast_3d(array[:96, :96]), 96, 96)
    readings = {}

    def read(step: int, _: dict) -> None:
        processes = [psutil.Process(), *psutil.Process().children()]
        readings[step] = sum(p.memory_full_info().pss for p in processes) / 1e6, sum(p.num_fds() for p in processes)

    small = {"model.detail": [8, 16], "stages.detail.crop": 32, "stages.detail.batch": 4}
    plan = maskwright.train(work / "data", model="tiny", steps=steps, set=small, dry_run=True).plan
    plan.replace(stages=(plan.stages[0].replace(steps=steps),), checkpoint_every=100).save(work / "plan.json")
    maskwright.train(work / "data", out=work / "run", plan=work / "plan.json", workers=2, sink=read, score=False)
    return readings


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for step, (megabytes, files) in list(soak(Path(temporary), 300, 5000).items())[4::5]:
            print(f"step {step}: {megabytes:.0f} MB, {files} open files")
