"""The commands' flags, and from those to a function's call. A flag that is not given keeps the function's default."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from maskwright import __version__
from maskwright.errors import MaskwrightError


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading a data folder (with a spec, only --skip-bad applies)").add_argument
    add(
        "--images",
        metavar="GLOB",
        action="append",
        help="a folder or quoted glob of the images, if they are not found",
    )
    add("--masks", metavar="GLOB", action="append", help="the same for the labels: masks or annotation files")
    add("--classes", metavar="FILE", help="class names and colours; can also merge, renumber or ignore values")
    add(
        "--ignore",
        metavar="VALUE",
        action="append",
        help="the ignore index: a number, '#rrggbb' or class name; repeatable",
    )
    add(
        "--bands",
        metavar="LIST",
        action="append",
        help="the bands (channels) to train on, by name or number from 1: 4,3,2",
    )
    add("--split-lists", metavar="GLOB", help="the files that list the splits, or none, if there are several sets")
    add(
        "--group",
        metavar="REGEX",
        help="files whose paths give the same match stay in one split: 'patient[0-9]+'; '.+' for no groups",
    )
    add(
        "--class-field",
        metavar="NAME",
        help="the column or property with a shape's class; `file` or `folder` to use that name; `none` for one class",
    )
    add(
        "--objects",
        action="store_true",
        help="instance segmentation: the labels are separate objects, such as an id for each cell",
    )
    add("--no-objects", dest="objects", action="store_false", help="semantic segmentation: a mask's values are classes")
    add("--overlapping", action="store_true", help="multi-label: a pixel can have several classes")
    add(
        "--no-overlapping",
        dest="overlapping",
        action="store_false",
        help="one class a pixel: the smaller or topmost shape wins",
    )
    add("--missing-labels", choices=["background", "skip"], help="how to treat an image without a label file")
    add(
        "--unannotated",
        choices=["background", "skip"],
        help="how to treat the rest of a slide that has no annotated region",
    )
    add(
        "--partial-labels",
        metavar="GLOB",
        action="append",
        help="images not annotated for every class, whose background is ignored",
    )
    add("--skip-bad", action="store_true", help="skip the files that have errors")


def add_spacing_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--spacing", metavar="Z,Y,X", help="voxel spacing in mm, if the files lack it: slices, rows, columns"
    )


def add_postprocessing_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("post-processing").add_argument
    add(
        "--threshold",
        type=float,
        metavar="P",
        help="the least foreground probability, from 0 to 1; higher gives fewer false alarms",
    )
    add("--min-size", type=int, metavar="N", help="remove connected components of fewer pixels")


def add_mpp_flag(parser: argparse.ArgumentParser) -> None:
    what = "predict slides at this many microns per pixel (the default is the model's, or else full size)"
    parser.add_argument("--mpp", type=float, metavar="MICRONS", help=what)


def add_device_flags(parser: argparse.ArgumentParser, *, precision: bool = False, processes: bool = False) -> None:
    parser.add_argument("--device", help="auto (the default), cpu, cuda, cuda:N or mps")
    if processes:
        parser.add_argument("--processes", type=int, metavar="N", help="data-parallel processes; on GPUs, one for each")
    if precision:
        parser.add_argument(
            "--precision",
            choices=["auto", "fp32", "bf16", "fp16"],
            help="auto (the default) is fp32; mixed precision can be faster, and changes a few pixels",
        )
        parser.add_argument(
            "--tta", action="store_true", help="test-time augmentation with flips: slower, often a little better"
        )


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("more scores").add_argument
    add("--per-image", metavar="FILE.csv", help="write each image's scores")
    add("--boundaries", action="store_true", help="also boundary IoU, HD95 and surface Dice")
    add(
        "--spacing",
        metavar="SIZE",
        help="for those, the pixel size: 0.5 or 0.5,0.8 (the default is 1); or the voxel spacing Z,Y,X",
    )
    add("--tolerance", type=float, metavar="DISTANCE", help="for surface Dice (the default is two pixels)")


def add_verbose_flag(parser: argparse.ArgumentParser, what: str = "also print the reasons for the plan") -> None:
    parser.add_argument("--verbose", action="store_true", help=what)


def add_running_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add(
        "--workers",
        type=int,
        metavar="N",
        help="data loader workers (the default is 0 on a CPU, and by core count on a GPU)",
    )
    add(
        "--micro-batch",
        type=int,
        metavar="N",
        help="accumulate gradients over batches of N (on a GPU the default fits its memory)",
    )
    add("--compile", action="store_true", help="use torch.compile; compile time is not counted in --time")
    add("--profile", action="store_true", help="print where each stage's time goes")
    add("--no-score", dest="score", action="store_false", help="stop once the model is saved")
    add_device_flags(parser, processes=True)
    add_verbose_flag(parser)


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
    add_verbose_flag(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder of images and labels, or a spec")
    add("--write-spec", metavar="FILE.yaml", help="write the inferred data spec, to edit and to pass as DATA")
    add("--write-masks", metavar="DIR", help="write the labels as masks, as training reads them")
    add("--report", metavar="FILE.html", help="write a page that shows the labels over their images")
    add("--anomaly", action="store_true", help="read the data as `train --anomaly` does")
    add_verbose_flag(parser, "list every file of every problem")
    add_spacing_flag(parser)
    add_data_flags(parser)


def _paint(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGES", help="a folder of images, which is never changed")
    add("--out", metavar="DIR", required=True, help="the folder for the strokes; pass it again to continue")
    add("--port", type=int, metavar="N", help="the default is 8765, or any that is free")
    add(
        "--masks",
        metavar="GLOB",
        action="append",
        help="labels to load and correct, as for check, or a spec; repeatable",
    )
    add("--classes", metavar="FILE", help="the names of the classes in --masks")
    add("--ignore", metavar="VALUE", action="append", help="a value in --masks that means no label; repeatable")
    add("--objects", action="store_true", help="the shapes or numbers in --masks are separate objects")
    add("--no-objects", dest="objects", action="store_false", help="they are classes")
    add("--class-field", metavar="NAME", help="what names the class of a shape in --masks, as for check")
    add("--missing-labels", choices=["background", "skip"], help="how to treat an image without a file in --masks")
    add("--skip-bad", action="store_true", help="skip the files in --masks that have errors")
    add("--init", metavar="RUN", help="start from this trained model and its classes")
    add_device_flags(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder of images and labels, or a spec")
    add("--out", metavar="RUN", help="the folder for the plan, logs, model and scores")
    add("--time", help="wall-clock budget up to the saved model: 90s, 10m, 2h (the default suits the data's size)")
    add("--steps", type=int, metavar="N", help="a budget in training steps, in place of --time")
    add("--fps", type=float, metavar="N", help="the model must predict N typical images a second on this machine")
    add("--model", help="auto (the default), tiny, dinov2-small, unet, fpn:resnet50, ...; a wrong name lists all")
    add("--encoder", metavar="NAME", help="any timm model as the frozen encoder of the default recipe")
    add("--unlabelled", metavar="DIR", help="semi-supervised: images for pseudo-labels, used if validation improves")
    add("--anomaly", action="store_true", help="anomaly detection: train on good images alone, without labels")
    add("--plan", metavar="FILE", help="run this stored or edited plan.json")
    add(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        help="change a field of the plan: stages.head.steps=500; repeatable",
    )
    add("--dry-run", action="store_true", help="only show the plan")
    add("--folds", type=int, metavar="K", help="K-fold cross-validation; trains K more models")
    add("--seed", type=int, metavar="N", help="the random seed (the default is 0)")
    add("--init", metavar="WEIGHTS", help="fine-tune a run, a checkpoint, or a state dict that fits --model")
    add("--deterministic", action="store_true", help="on a GPU, use only deterministic kernels")
    add("--checkpoint-every", type=int, metavar="STEPS", help="the default is about once a minute")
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
    add(
        "--miss-rate",
        type=float,
        metavar="P",
        help="find the --threshold and --min-size with the fewest false alarms at this miss rate, such as 0.01",
    )
    add_mpp_flag(parser)
    add_device_flags(parser, precision=True, processes=True)
    add_postprocessing_flags(parser)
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
    add("inputs", metavar="INPUT", nargs="+", help="images, volumes or slides, or folders of them")
    add("--out", metavar="DIR", required=True, help="the folder for the masks")
    add("--overwrite", action="store_true", help="replace any file in DIR that has a mask's name")
    add("--confidence", action="store_true", help="also write each pixel's probability, in percent, to DIR/confidence")
    add("--overlays", action="store_true", help="also write the masks over their images to DIR/overlays")
    add("--polygons", action="store_true", help="also write GeoJSON to DIR/polygons")
    add("--areas", action="store_true", help="also write each class's square metres or millilitres to DIR/areas.csv")
    add(
        "--objects",
        action="store_true",
        help="also write instance masks, counts and measurements: DIR/objects, DIR/counts.csv, DIR/objects.csv",
    )
    add(
        "--summary",
        action="store_true",
        help="also write a verdict and confidence for each image: DIR/images.csv, DIR/folders.csv",
    )
    add(
        "--format",
        metavar="TOOL",
        action="append",
        help="also write for coco, labelme, cvat, label-studio, imagej or slicer to import, to DIR/TOOL; repeatable",
    )
    add(
        "--spacing",
        metavar="SIZE",
        help="the pixel size for --objects (one value, or height,width); voxel spacing Z,Y,X in mm; or a slide's microns per pixel",
    )
    add_mpp_flag(parser)
    add_postprocessing_flags(parser)
    add_device_flags(parser, precision=True, processes=True)


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add(
        "data",
        metavar="DATA",
        nargs="?",
        help="images to verify the file and calibrate --int8 on; the default is the run's own data",
    )
    add("--out", metavar="FILE.onnx", required=True)
    add("--int8", action="store_true", help="quantise to int8, and measure the score and the speed-up")
    add(
        "--one-tile",
        action="store_true",
        help="export the network without the sliding window, for runtimes without Loop",
    )
    add("--overwrite", action="store_true", help="replace FILE.onnx")
    add_postprocessing_flags(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, its model folder, an ONNX file, or hf://OWNER/NAME")
    add("--host", metavar="H", help="the default is 127.0.0.1; any other needs a token in MASKWRIGHT_TOKEN")
    add("--port", type=int, metavar="N", help="the default is 8000")
    add_mpp_flag(parser)
    add_postprocessing_flags(parser)
    add_device_flags(parser, precision=True)


def _distill(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the teacher")
    add("unlabelled", metavar="UNLABELLED", nargs="?", help="more images, for the teacher's pseudo-labels")
    add("--out", metavar="RUN2", required=True)
    add("--time", help="wall-clock budget up to the saved model (the default is 10m)")
    add("--steps", type=int, metavar="N", help="a budget in training steps, in place of --time")
    add("--model", help="auto (the default), compact, tiny, or a decoder such as fpn")
    add("--seed", type=int, metavar="N", help="the random seed (the default is 0)")
    add("--skip-bad", action="store_true", help="skip the files that have errors")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    add_running_flags(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("--out", metavar="FILE.html", help="the default is RUN/report.html")


def _review(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("--folds", type=int, metavar="K", help="cross-validation folds, each with a quick model (the default is 3)")
    add("--skip-bad", action="store_true", help="skip the files that have errors")
    add_device_flags(parser)


def _compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help="each later one is compared with the first")
    add("--data", metavar="DIR", help="score all on these labelled images; RUN can then be any model or ONNX file")
    add("--split", help="train, val, test or all")
    add("--report", metavar="FILE.html", help="write a page with the models side by side")
    add_device_flags(parser)
    add_data_flags(parser)


def _embed(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("data", metavar="DATA", nargs="?", help="the default is the run's own data")
    add("--out", metavar="FILE", required=True, help="a NumPy .npz archive")
    add("--probe", action="store_true", help="fit a linear probe, and score it on held-out images")
    add("--points", type=int, metavar="N", help="labelled pixels for each tile (the default is 64)")
    add("--split", help="train, val, test or all (the default)")
    add("--overwrite", action="store_true", help="replace FILE")
    add_device_flags(parser)
    add_data_flags(parser)


SUBCOMMANDS = (
    Subcommand("demo", "train and score on a small generated set", "--out runs/demo", _demo),
    Subcommand("check", "show how the data is read, and its problems", "tiles/ --ignore 255", _check),
    Subcommand("paint", "paint a few strokes in the browser, and get a model", "photos/ --out painted/", _paint),
    Subcommand("train", "plan, train and score a model", "tiles/ --out runs/first --time 10m", _train),
    Subcommand("resume", "continue a run exactly where it stopped", "runs/first --processes 2", _resume),
    Subcommand("evaluate", "score a model at full resolution", "runs/first --split test", _evaluate),
    Subcommand("score", "score masks from any tool against the ground truth", "predicted/ tiles/masks/", _score),
    Subcommand("predict", "write masks for images and folders", "runs/first new_images/ --out masks/", _predict),
    Subcommand(
        "export", "write the model as one ONNX file, and check it", "runs/first --out model.onnx --int8", _export
    ),
    Subcommand("serve", "serve predictions over HTTP", "runs/first --port 8000", _serve),
    Subcommand("distill", "distil a run into a small, fast model", "runs/first more_images/ --out runs/fast", _distill),
    Subcommand("report", "write a run's offline HTML report", "runs/first", _report),
    Subcommand("review", "rank the labels that are likeliest to be wrong", "runs/first", _review),
    Subcommand("compare", "test whether models differ significantly", "runs/first runs/second", _compare),
    Subcommand(
        "embed", "write encoder features with their labels", "runs/first tiles/ --out features.npz --probe", _embed
    ),
)
"""In the order of `--help`."""


class Invocation(NamedTuple):
    command: str
    positional: list[str]
    options: dict[str, Any]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MaskwrightError(f"{message}. See `{self.prog} --help`.")


def _build() -> argparse.ArgumentParser:
    top = _Parser(
        prog="maskwright",
        description="Semantic and instance segmentation: a folder of images and labels in; a model, scores and masks out.",
        epilog="example: maskwright train tiles/ --out runs/first --time 10m",
    )
    top.add_argument("--version", action="version", version=f"maskwright {__version__}")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in SUBCOMMANDS:
        add_command(subparsers, command)
    return top


def add_command(subparsers: argparse._SubParsersAction, command: Subcommand) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(
        command.name,
        help=command.summary,
        description=command.summary[0].upper() + command.summary[1:] + ".",
        epilog=f"example: maskwright {command.name} {command.example}",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    command.add_flags(parser)
    return parser


def parse(arguments: Sequence[str]) -> Invocation:
    options = vars(_build().parse_args(arguments))
    command = options.pop("command")
    options.pop("json", None)
    if "set" in options:
        options["set"] = _plan_changes(options["set"])
    positional = _pop_positional(options)
    return Invocation(command, positional, options)


def _plan_changes(texts: Sequence[str]) -> dict[str, str]:
    changes = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise MaskwrightError(f"--set {text} has no value. Write it as KEY=VALUE, such as model.scale=0.5.")
        changes[key] = value
    return changes


def _pop_positional(options: dict[str, Any]) -> list[str]:
    """`predict` takes `*inputs` and `compare` takes `*runs`, which cannot be passed by name."""
    if "inputs" in options:
        return [options.pop("run"), *options.pop("inputs")]
    return options.pop("runs", [])
