"""A run's losses and scores in Weights & Biases. It needs `pip install wandb`.

python examples/wandb_sink.py DATA runs/tracked

Nothing leaves the machine until `wandb sync`, unless WANDB_MODE is set to `online`.
"""

import os
import sys
from pathlib import Path

import maskwright

os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def main(data: Path, folder: Path, **options: object) -> None:
    import wandb

    with wandb.init(project="segmentation", dir=folder) as tracked:
        result = maskwright.train(
            data, out=folder / "run", sink=lambda step, values: tracked.log(values, step=step), **options
        )
        tracked.summary["miou"] = result.scores.miou


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), time="5m")
