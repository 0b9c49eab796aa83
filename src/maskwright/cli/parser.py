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


def _device_flags(parser: argparse.ArgumentParser, *, precision: bool = False, processes: bool = False) -> None:
    parser.add_argument("--device", help="auto (the default), cpu, cuda, cuda:N or mps")
    if processes:
        parser.add_argument("--processes", type=int, metavar="N", help="share the work; on GPUs, one for each")
    if precision:
        parser.add_argument(
            "--precision", choices=["fp32", "bf16", "fp16"], help="fp32 (the default) is exact; bf16 can be faster"
        )
        parser.add_argument("--tta", action="store_true", help="average over flips: slower, and often a little better")


def _scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("more scores").add_argument
    add("--per-image", metavar="FILE.csv", help="write each image's scores")
    add("--boundaries", action="store_true", help="also boundary IoU, HD95 and surface Dice")
    add(
        "--spacing",
        metavar="SIZE",
        help="for those, a pixel's size, or its height and width: 0.5,0.8 (the default is 1)",
    )
    add("--tolerance", type=float, metavar="DISTANCE", help="for surface Dice (the default is two pixels)")


def _running_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("carrying out the plan").add_argument
    add("--workers", type=int, metavar="N", help="loader processes (the default is 0 on a CPU and 4 on a GPU)")
    add("--micro-batch", type=int, metavar="N", help="the most crops at once (on a GPU the default fits its memory)")
    add("--compile", action="store_true", help="use torch.compile; compiling comes on top of the budget")
    add("--profile", action="store_true", help="say where each stage's time goes")
    add("--no-score", dest="score", action="store_false", help="stop once the model is saved")
    _device_flags(parser, processes=True)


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
    add("--init", metavar="WEIGHTS", help="fine-tune a run, a checkpoint, or a state dict that fits --model")
    add("--deterministic", action="store_true", help="on a GPU, use only kernels that repeat exactly")
    add("--checkpoint-every", type=int, metavar="STEPS")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    _running_flags(parser)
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
    check.add_argument("--report", metavar="FILE.html", help="write a page that shows the labels over their images")
    _data_flags(check)

    _train_flags(command("train", "plan, train and score a model", "tiles/ --out runs/first --time 10m"))

    resume = command("resume", "go on exactly where a run stopped", "runs/first --processes 2")
    resume.add_argument("run", metavar="RUN")
    resume.add_argument("data", metavar="DATA", nargs="?", help="where the run's data is, if it has moved")
    _running_flags(resume)

    evaluate = command("evaluate", "score a model at the labels' own size", "runs/first --split test")
    evaluate.add_argument("run", metavar="RUN", help="a run, its model folder, or an ONNX file")
    evaluate.add_argument("data", metavar="DATA", nargs="?", help="the default is the run's held-out images")
    evaluate.add_argument("--split", help="train, val, test or all")
    _device_flags(evaluate, precision=True, processes=True)
    _scoring_flags(evaluate)
    _data_flags(evaluate)

    score = command("score", "score masks from any tool against true ones", "predicted/ tiles/masks/")
    score.add_argument("predicted", metavar="PREDICTED", help="a folder of masks")
    score.add_argument("truth", metavar="TRUTH", help="a folder of masks, or a whole data set")
    score.add_argument("--split", help="only this split of TRUTH")
    _scoring_flags(score)
    _data_flags(score)

    predict = command("predict", "write masks for images and folders", "runs/first new_images/ --out masks/")
    predict.add_argument("run", metavar="RUN", help="a run, its model folder, or an ONNX file")
    predict.add_argument("inputs", metavar="INPUT", nargs="+")
    predict.add_argument("--out", metavar="DIR", required=True)
    predict.add_argument("--overwrite", action="store_true", help="replace any file in DIR that has a mask's name")
    add = predict.add_argument
    add("--confidence", action="store_true", help="also write each pixel's probability, in percent, to DIR/confidence")
    add("--overlays", action="store_true", help="also write the masks over their images to DIR/overlays")
    add("--polygons", action="store_true", help="also write GeoJSON to DIR/polygons")
    add("--areas", action="store_true", help="also write each class's pixels and square metres to DIR/areas.csv")
    _device_flags(predict, precision=True, processes=True)

    export = command("export", "write the model as one ONNX file, and check it", "runs/first --out model.onnx --int8")
    export.add_argument("run", metavar="RUN")
    export.add_argument("data", metavar="DATA", nargs="?", help="for --int8; the default is the run's own data")
    export.add_argument("--out", metavar="FILE.onnx", required=True)
    export.add_argument("--int8", action="store_true", help="quantise, and say what that costs and gains")
    export.add_argument("--overwrite", action="store_true", help="replace FILE.onnx")

    distill = command("distill", "train a small, fast model from a run", "runs/first more_images/ --out runs/fast")
    add = distill.add_argument
    add("run", metavar="RUN", help="the teacher")
    add("unlabelled", metavar="UNLABELLED", nargs="?", help="more images, which the teacher labels")
    add("--out", metavar="RUN2", required=True)
    add("--time", help="from the start to the saved model (the default is 10m)")
    add("--steps", type=int, metavar="N", help="a number of steps in place of a time")
    add("--model", help="auto (the default), compact, tiny, or a decoder such as fpn")
    add("--seed", type=int, metavar="N")
    add("--skip-bad", action="store_true", help="go on without the files that have errors")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    _running_flags(distill)

    report = command("report", "write a run's offline HTML report", "runs/first")
    report.add_argument("run", metavar="RUN")
    report.add_argument("--out", metavar="FILE.html", help="the default is RUN/report.html")

    review = command("review", "rank labels to check, and images to label next", "runs/first more_images/")
    review.add_argument("run", metavar="RUN")
    review.add_argument("unlabelled", metavar="UNLABELLED", nargs="?", help="a folder of images without labels")
    review.add_argument("--folds", type=int, metavar="K", help="quick models to train (the default is 3)")
    review.add_argument("--skip-bad", action="store_true", help="go on without the files that have errors")
    _device_flags(review)

    compare = command("compare", "say whether runs differ by more than noise", "runs/first runs/second")
    compare.add_argument("runs", metavar="RUN", nargs="+", help="each later one is compared with the first")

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
    positional = [options.pop("run"), *options.pop("inputs")] if "inputs" in options else options.pop("runs", [])
    return options.pop("command"), positional, options
