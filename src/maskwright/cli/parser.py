"""The commands and their flags. A flag that is not given is left to the function's own default."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from maskwright import __version__
from maskwright.errors import MaskwrightError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MaskwrightError(f"{message}. See `{self.prog} --help`.")


def _data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the data").add_argument
    add(
        "--images",
        metavar="GLOB",
        action="append",
        help="a folder or a quoted glob in the data, if the images are not found",
    )
    add("--masks", metavar="GLOB", action="append", help="the same for the labels: masks, or files of shapes")
    add("--classes", metavar="FILE", help="class names and colours; can also merge, renumber or ignore values")
    add(
        "--ignore",
        metavar="VALUE",
        action="append",
        help="a number, '#rrggbb' or class name that is no label; repeatable",
    )
    add("--bands", metavar="LIST", action="append", help="the bands to train on, by name or number from 1: 4,3,2")
    add("--split-lists", metavar="GLOB", help="the files that list the splits, or none, if there are several sets")
    add("--skip-bad", action="store_true", help="go on without the files that have errors")


def _device_flags(parser: argparse.ArgumentParser, *, precision: bool = False) -> None:
    parser.add_argument("--device", help="auto (the default), cpu, cuda, cuda:N or mps")
    if precision:
        parser.add_argument(
            "--precision", choices=["fp32", "bf16", "fp16"], help="fp32 (the default) is exact; bf16 can be faster"
        )


def _train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="the folder of images and labels")
    add("--out", metavar="RUN", help="the folder for the plan, logs, model and scores")
    add("--time", help="from the start to the saved model: 90s, 10m, 2h (the default suits the data's size)")
    add("--steps", type=int, metavar="N", help="a number of steps in place of a time")
    add("--model", help="auto (the default), tiny, dinov2-small, unet, fpn:resnet50, ...; a wrong name lists all")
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
    add("--workers", type=int, metavar="N", help="loader processes (the default is 0 on a CPU and 4 on a GPU)")
    add("--checkpoint-every", type=int, metavar="STEPS")
    add("--no-score", dest="score", action="store_false", help="stop once the model is saved")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    _device_flags(parser)
    _data_flags(parser)


def _build() -> argparse.ArgumentParser:
    top = _Parser(
        prog="maskwright",
        description="Semantic segmentation: a folder of images and labels in; a model, scores and masks out.",
        epilog="example: maskwright train tiles/ --out runs/first --time 10m",
    )
    top.add_argument("--version", action="version", version=f"maskwright {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog=f"example: maskwright {name} {example}",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return parser

    demo = command("demo", "train and score on a small generated set", "--out runs/demo")
    demo.add_argument("--out", metavar="RUN", help="the default is runs/demo")
    demo.add_argument("--time", help="the default is 60s")
    demo.add_argument("--overwrite", action="store_true", help="replace the run that is in --out")
    _device_flags(demo)

    check = command("check", "say how the data is read and what is wrong with it", "tiles/ --ignore 255")
    check.add_argument("data", metavar="DATA")
    check.add_argument("--write-masks", metavar="DIR", help="write the labels as they were understood")
    _data_flags(check)

    _train_flags(command("train", "plan, train and score a model", "tiles/ --out runs/first --time 10m"))

    evaluate = command("evaluate", "score a model at the labels' own size", "runs/first --split test")
    evaluate.add_argument("run", metavar="RUN")
    evaluate.add_argument("data", metavar="DATA", nargs="?", help="the default is the run's held-out images")
    evaluate.add_argument("--split", help="train, val, test or all")
    _device_flags(evaluate, precision=True)
    _data_flags(evaluate)

    score = command("score", "score masks from any tool against true ones", "predicted/ tiles/masks/")
    score.add_argument("predicted", metavar="PREDICTED", help="a folder of masks")
    score.add_argument("truth", metavar="TRUTH", help="a folder of masks, or a whole data set")
    score.add_argument("--split", help="only this split of TRUTH")
    _data_flags(score)

    predict = command("predict", "write masks for images and folders", "runs/first new_images/ --out masks/")
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("inputs", metavar="INPUT", nargs="+")
    predict.add_argument("--out", metavar="DIR", required=True)
    predict.add_argument("--overwrite", action="store_true", help="replace any file in DIR that has a mask's name")
    _device_flags(predict, precision=True)

    embed = command("embed", "write encoder features with their labels", "runs/first tiles/ --out features.npz --probe")
    embed.add_argument("run", metavar="RUN")
    embed.add_argument("data", metavar="DATA", nargs="?", help="the default is the run's own data")
    embed.add_argument("--out", metavar="FILE", required=True, help="a NumPy .npz archive")
    embed.add_argument("--probe", action="store_true", help="fit a linear classifier, and score it on other images")
    embed.add_argument("--points", type=int, metavar="N", help="labelled pixels for each tile (the default is 64)")
    embed.add_argument("--split", help="train, val, test or all (the default)")
    embed.add_argument("--overwrite", action="store_true", help="replace FILE")
    _device_flags(embed)
    _data_flags(embed)
    return top


def parse(arguments: Sequence[str]) -> tuple[str, list[str], dict[str, Any]]:
    """The function's name, and its positional and keyword arguments."""
    options = vars(_build().parse_args(arguments))
    options.pop("json", None)
    if "set" in options:
        if loose := [text for text in options["set"] if "=" not in text]:
            raise MaskwrightError(f"--set {loose[0]} has no value. Write it as KEY=VALUE, such as model.scale=0.5.")
        options["set"] = dict(text.split("=", 1) for text in options["set"])
    positional = [options.pop("run"), *options.pop("inputs")] if "inputs" in options else []
    return options.pop("command"), positional, options
