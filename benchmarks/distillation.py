"""A model distilled for ten minutes against its teacher: test mIoU, and the time to predict 60 test images.

python benchmarks/distillation.py TEACHER_RUN --out runs/distilled
"""

import argparse
import time
from pathlib import Path

from sets import timed

import maskwright
from maskwright.schema.run_record import DataRecord
from maskwright.support.memory import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/distilled"))
    given = parser.parse_args()
    keep_freed_memory()
    result, _, gigabytes = timed("distill", given.teacher, "--out", given.out, "--time", "10m", "--overwrite")
    print(f"Saved after {result['seconds']:.0f} s, with {gigabytes:.1f} GB.")
    record = DataRecord.load(given.teacher / "data.json")
    images = [Path(record.root) / name for name, split in record.splits.items() if split == "test"][:60]
    figures = {}
    for run in (given.out, given.teacher):
        model = maskwright.load(run)
        model.predict(images[0])
        started = time.perf_counter()
        for image in images:
            model.predict(image)
        figures[run] = (time.perf_counter() - started) / len(images), maskwright.resume(run).scores.miou
        print(f"{run}: {1000 * figures[run][0]:.0f} ms an image, mIoU {100 * figures[run][1]:.1f}")
    (fast, kept), (slow, whole) = figures.values()
    print(f"{slow / fast:.1f} times as fast, with {kept / whole:.1%} of the mIoU.")


if __name__ == "__main__":
    main()
