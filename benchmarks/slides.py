"""Time and peak memory on generated slides of 100,000 x 100,000 pixels, with more and with less tissue."""

import argparse
import tempfile
from pathlib import Path

from sets import timed
from slide_files import write_slide


def predict_only(run: str, side: int, fractions: list[float]) -> None:
    outputs = ["--objects", "--confidence", "--overlays", "--areas", "--summary"]
    print("| Tissue | `predict` | With every output | `score` |\n|---|---|---|---|")
    for tissue in fractions:
        with tempfile.TemporaryDirectory() as temporary:
            data, masks, others = (Path(temporary, name) for name in ("data", "masks", "others"))
            data.mkdir()
            write_slide(data / "a.svs", side, tissue=tissue)
            calls = [
                ("predict", run, data / "a.svs", "--out", masks),
                ("predict", run, data / "a.svs", "--out", others, *outputs),
                ("score", masks, data),
            ]
            cells = [f"{seconds:.0f} s, {memory:.1f} GB" for _, seconds, memory in (timed(*call) for call in calls)]
            print(f"| {tissue:.1%} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=100_000)
    parser.add_argument("--tissue", type=float, nargs="+", default=[0.1, 0.025], help="fractions of the slide")
    parser.add_argument("--model", default="auto")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--microns", help="in place of the planner's level")
    parser.add_argument("--run", help="only predict, with this model of such slides: plainly, and with every output")
    given = parser.parse_args()
    if given.run:
        return predict_only(given.run, given.side, given.tissue)
    budget = ["--model", given.model, "--steps", given.steps]
    budget += ["--set", f"model.microns={given.microns}"] if given.microns else []
    print("| Tissue | `check` | `train` | `predict` | Microns | mIoU |\n|---|---|---|---|---|---|")
    for tissue in given.tissue:
        with tempfile.TemporaryDirectory() as temporary:
            data, run, masks = (Path(temporary, name) for name in ("data", "run", "masks"))
            data.mkdir()
            write_slide(data / "a.svs", given.side, tissue=tissue)
            calls = [
                ("check", data),
                ("train", data, "--out", run, *budget),
                ("predict", run, data / "a.svs", "--out", masks),
            ]
            results = [timed(*call) for call in calls]
            trained = results[1][0]
            cells = [f"{seconds:.0f} s, {memory:.1f} GB" for _, seconds, memory in results]
            cells += [f"{trained['plan']['model']['microns']:g}", f"{100 * trained['scores']['miou']:.1f}"]
            print(f"| {tissue:.1%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
