"""Five minutes on CamVid with `--fps`, on the scoreboard's split.

    python benchmarks/frame_rates.py DATA

The targets are an mIoU of 64 at 40 images a second and 70 at 10, or at 16 and 4 with AVX2 alone.
Run it with nothing else on the machine.
"""

import argparse
import tempfile
from pathlib import Path

from scoreboard import processor, tasks
from sets import stage_images, timed


def main(data: Path, work: Path, rates: list[float], seconds: int) -> None:
    camvid = tasks(data)["camvid"].data
    train, test = camvid.link(data, work)
    images = stage_images(test, work / "images")
    print(
        "| `--fps` | Model | Scale | Test mIoU | Images/s in memory | From file to file | Saved after | Peak memory |"
    )
    print("|---" * 8 + "|")
    for fps in rates:
        run = work / f"{fps:g}"
        budget = "--time", f"{seconds}s", "--fps", fps, "--no-score"
        trained, _, gigabytes = timed("train", train, "--out", run, *budget, *camvid.flags)
        _, for_one, _ = timed("predict", run, next(images.rglob("*.jpg")), "--out", run / "one")
        predicted, for_all, _ = timed("predict", run, images, "--out", run / "masks")
        scores, *_ = timed("score", run / "masks", test, *camvid.flags)
        model, from_files = trained["plan"]["model"], (len(predicted["masks"]) - 1) / (for_all - for_one)
        print(
            f"| {fps:g} | {model['encoder']} | {model['scale']} | {100 * scores['miou']:.1f} | {trained['fps']:.1f} "
            f"| {from_files:.1f} | {trained['seconds']:.0f} s | {gigabytes:.1f} GB |",
            flush=True,
        )
    print(f"\n{processor()}. From file to file leaves out starting up.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fps", nargs="+", type=float, default=[40, 10])
    parser.add_argument("--seconds", type=int, default=300)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(asked.data.resolve(), Path(temporary), asked.fps, asked.seconds)
