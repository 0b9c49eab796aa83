"""What a long budget is best spent on: the frozen encoder, a larger one, or fine-tuning. Run it alone on the machine.

The planner fine-tunes only in time that the other stages have no need of. Here it is made to do so sooner.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from sets import SETS

import maskwright
from maskwright.planning import frozen_encoder

FEW_DETAIL_STEPS = 100
WAYS = {
    "as planned": {},
    "dinov2-small": {"model": "dinov2-small"},
    "dinov2-base": {"model": "dinov2-base"},
    "fine-tuned": {"model": "dinov2-small"},
}


def measure(way: str, given: argparse.Namespace) -> str:
    chosen, run = SETS[given.set], given.out / f"{given.set}-{way.replace(' ', '-')}"
    train, test = chosen.link(given.data, given.out)
    detail_steps = FEW_DETAIL_STEPS if way == "fine-tuned" else frozen_encoder._USEFUL_DETAIL_STEPS
    with (
        tempfile.TemporaryDirectory() as cold,
        patch.dict(os.environ, MASKWRIGHT_CACHE=cold),
        patch.object(frozen_encoder, "_USEFUL_DETAIL_STEPS", detail_steps),
    ):
        result = maskwright.train(train, out=run, time=given.time, ignore=chosen.ignore, overwrite=True, **WAYS[way])
        tested = maskwright.evaluate(run, test, ignore=chosen.ignore)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    watched = ", ".join(f"{100 * row['val_miou']:.1f}" for row in rows if "val_miou" in row)
    stages = ", ".join(f"{stage.name} {stage.steps}" for stage in result.plan.stages)
    model = f"{result.plan.model.encoder} at {result.plan.model.scale}"
    scores = f"{100 * result.scores.miou:.1f} | {100 * tested.miou:.1f}"
    return f"| {way} | {model} | {stages} | {watched} | {scores} | {result.seconds:.0f} s | {result.fps:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds camvid and dubai-aerial")
    parser.add_argument("--set", choices=("dubai", "camvid"), default="dubai")
    parser.add_argument("--time", default="10m")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--out", type=Path, default=Path("runs/long-budgets"))
    given = parser.parse_args()
    print("| Way | Encoder and scale | Steps | While training | Validation | Test | Saved after | Images a second |")
    for way in given.ways:
        print(measure(way, given), flush=True)


if __name__ == "__main__":
    main()
