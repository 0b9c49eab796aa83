"""What bfloat16 costs and gains for one model, on some validation images.

python benchmarks/precision.py RUN
"""

import sys
import time
from pathlib import Path

import numpy as np

import maskwright
from maskwright.schema.run_record import DataRecord
from maskwright.support.memory import keep_freed_memory

IMAGES = 12


def main(run: Path) -> None:
    keep_freed_memory()
    record = DataRecord.load(run / "data.json")
    names = [name for name, split in record.splits.items() if split == "val"]
    images = [Path(record.root) / name for name in names[:: max(1, len(names) // IMAGES)][:IMAGES]]
    usual = None
    print("| Run as | Time for an image | Pixels as with no flag |\n|---|---|---|")
    for title, precision in {"No flag": "auto", "`--precision bf16`": "bf16"}.items():
        model = maskwright.load(run, precision=precision)
        model.predict(images[0])
        started = time.perf_counter()
        masks = np.concatenate([model.predict(image, indices=True).ravel() for image in images])
        seconds = (time.perf_counter() - started) / len(images)
        usual = masks if usual is None else usual
        print(f"| {title} | {1000 * seconds:.0f} ms | {np.mean(masks == usual):.2%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
