"""Each command's summary, example and flags. A flag has the name of its function's argument."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from maskwright.cli.shared_flags import (
    add_caution_flags,
    add_data_flags,
    add_device_flags,
    add_running_flags,
    add_scoring_flags,
    add_spacing_flag,
)


class Subcommand(NamedTuple):
    name: str
    summary: str
    example: str
    add_flags: Callable[[argparse.ArgumentParser], None]


def _demo(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="RUN", help="the default is runs/demo")
    add("--time", help="the default is 60s")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    add_device_flags(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder of images and labels, or a spec")
    add("--write-spec", metavar="FILE.yaml", help="write the whole reading, to edit and to pass in place of DATA")
    add("--write-masks", metavar="DIR", help="write the labels as they were understood")
    add("--report", metavar="FILE.html", help="write a page that shows the labels over their images")
    add_spacing_flag(parser)
    add_data_flags(parser)


def _paint(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGES", help="a folder of images, which is never changed")
    add("--out", metavar="DIR", required=True, help="the folder for the strokes; pass it again to go on")
    add("--port", type=int, metavar="N", help="the default is 8765, or any that is free")
    add(
        "--masks",
        metavar="GLOB",
        action="append",
        help="labels to load and correct, as for check, or a spec; repeatable",
    )
    add("--classes", metavar="FILE", help="the names of the classes in --masks")
    add("--ignore", metavar="VALUE", action="append", help="a value in --masks that means no label; repeatable")
    add("--init", metavar="RUN", help="start from this trained model and its classes")
    add_device_flags(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder of images and labels, or a spec")
    add("--out", metavar="RUN", help="the folder for the plan, logs, model and scores")
    add("--time", help="from the start to the saved model: 90s, 10m, 2h (the default suits the data's size)")
    add("--steps", type=int, metavar="N", help="a number of steps in place of a time")
    add("--fps", type=float, metavar="N", help="the model must predict N typical images a second on this machine")
    add("--model", help="auto (the default), tiny, dinov2-small, unet, fpn:resnet50, ...; a wrong name lists all")
    add("--encoder", metavar="NAME", help="any timm model as the frozen encoder of the default recipe")
    add("--plan", metavar="FILE", help="run this stored or edited plan.json")
    add(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        help="change a field of the plan: stages.head.steps=500; repeatable",
    )
    add("--dry-run", action="store_true", help="only show the plan")
    add("--folds", type=int, metavar="K", help="cross-validate after training; each fold trains once more")
    add("--seed", type=int, metavar="N")
    add("--init", metavar="WEIGHTS", help="fine-tune a run, a checkpoint, or a state dict that fits --model")
    add("--deterministic", action="store_true", help="on a GPU, use only kernels that repeat exactly")
    add("--checkpoint-every", type=int, metavar="STEPS")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    add_running_flags(parser)
    add_spacing_flag(parser)
    add_data_flags(parser)


def _resume(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("data", metavar="DATA", nargs="?", help="where the run's data is, if it has moved")
    add_running_flags(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, its model folder, an ONNX file, or hf://OWNER/NAME")
    add("data", metavar="DATA", nargs="?", help="the default is the run's held-out images")
    add("--split", help="train, val, test or all")
    add_device_flags(parser, precision=True, processes=True)
    add_caution_flags(parser)
    add_scoring_flags(parser)
    add_data_flags(parser)


def _score(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("predicted", metavar="PREDICTED", help="a folder of masks")
    add("truth", metavar="TRUTH", help="a folder of masks, a whole data set, or a spec")
    add("--split", help="only this split of TRUTH")
    add_scoring_flags(parser)
    add_data_flags(parser)


def _predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, its model folder, an ONNX file, or hf://OWNER/NAME")
    add("inputs", metavar="INPUT", nargs="+")
    add("--out", metavar="DIR", required=True)
    add("--overwrite", action="store_true", help="replace any file in DIR that has a mask's name")
    add("--confidence", action="store_true", help="also write each pixel's probability, in percent, to DIR/confidence")
    add("--overlays", action="store_true", help="also write the masks over their images to DIR/overlays")
    add("--polygons", action="store_true", help="also write GeoJSON to DIR/polygons")
    add("--areas", action="store_true", help="also write each class's square metres or millilitres to DIR/areas.csv")
    add(
        "--objects",
        action="store_true",
        help="also number, count and measure objects: DIR/objects, DIR/counts.csv, DIR/objects.csv",
    )
    add(
        "--format",
        metavar="TOOL",
        action="append",
        help="also write for coco, labelme, cvat or label-studio to import, to DIR/TOOL; repeatable",
    )
    add(
        "--spacing",
        metavar="SIZE",
        help="for --objects a pixel's size, or its height and width; or a voxel's Z,Y,X in mm",
    )
    add_caution_flags(parser)
    add_device_flags(parser, precision=True, processes=True)


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add(
        "data",
        metavar="DATA",
        nargs="?",
        help="to check the file on, and for --int8; the default is the run's own data",
    )
    add("--out", metavar="FILE.onnx", required=True)
    add("--int8", action="store_true", help="quantise, and say what that costs and gains")
    add("--one-tile", action="store_true", help="the network alone, without tiling, for runtimes that have no loops")
    add("--overwrite", action="store_true", help="replace FILE.onnx")


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, its model folder, an ONNX file, or hf://OWNER/NAME")
    add("--host", metavar="H", help="the default is 127.0.0.1; any other needs a token in MASKWRIGHT_TOKEN")
    add("--port", type=int, metavar="N", help="the default is 8000")
    add_caution_flags(parser)
    add_device_flags(parser, precision=True)


def _distill(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the teacher")
    add("unlabelled", metavar="UNLABELLED", nargs="?", help="more images, which the teacher labels")
    add("--out", metavar="RUN2", required=True)
    add("--time", help="from the start to the saved model (the default is 10m)")
    add("--steps", type=int, metavar="N", help="a number of steps in place of a time")
    add("--model", help="auto (the default), compact, tiny, or a decoder such as fpn")
    add("--seed", type=int, metavar="N")
    add("--skip-bad", action="store_true", help="go on without the files that have errors")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    add_running_flags(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("--out", metavar="FILE.html", help="the default is RUN/report.html")


def _review(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("unlabelled", metavar="UNLABELLED", nargs="?", help="a folder of images without labels")
    add("--folds", type=int, metavar="K", help="quick models to train (the default is 3)")
    add("--skip-bad", action="store_true", help="go on without the files that have errors")
    add_device_flags(parser)


def _compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help="each later one is compared with the first")


def _embed(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("data", metavar="DATA", nargs="?", help="the default is the run's own data")
    add("--out", metavar="FILE", required=True, help="a NumPy .npz archive")
    add("--probe", action="store_true", help="fit a linear classifier, and score it on other images")
    add("--points", type=int, metavar="N", help="labelled pixels for each tile (the default is 64)")
    add("--split", help="train, val, test or all (the default)")
    add("--overwrite", action="store_true", help="replace FILE")
    add_device_flags(parser)
    add_data_flags(parser)


SUBCOMMANDS = (
    Subcommand("demo", "train and score on a small generated set", "--out runs/demo", _demo),
    Subcommand("check", "say how the data is read and what is wrong with it", "tiles/ --ignore 255", _check),
    Subcommand("paint", "paint a few strokes in the browser, and get a model", "photos/ --out painted/", _paint),
    Subcommand("train", "plan, train and score a model", "tiles/ --out runs/first --time 10m", _train),
    Subcommand("resume", "go on exactly where a run stopped", "runs/first --processes 2", _resume),
    Subcommand("evaluate", "score a model at the labels' own size", "runs/first --split test", _evaluate),
    Subcommand("score", "score masks from any tool against true ones", "predicted/ tiles/masks/", _score),
    Subcommand("predict", "write masks for images and folders", "runs/first new_images/ --out masks/", _predict),
    Subcommand(
        "export", "write the model as one ONNX file, and check it", "runs/first --out model.onnx --int8", _export
    ),
    Subcommand("serve", "answer predictions over HTTP", "runs/first --port 8000", _serve),
    Subcommand("distill", "train a small, fast model from a run", "runs/first more_images/ --out runs/fast", _distill),
    Subcommand("report", "write a run's offline HTML report", "runs/first", _report),
    Subcommand("review", "rank labels to check, and images to label next", "runs/first more_images/", _review),
    Subcommand("compare", "say whether runs differ by more than noise", "runs/first runs/second", _compare),
    Subcommand(
        "embed", "write encoder features with their labels", "runs/first tiles/ --out features.npz --probe", _embed
    ),
)
"""In the order of `--help`."""
