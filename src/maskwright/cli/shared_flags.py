"""The flags that several commands have."""

import argparse


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading a folder of data; of these, a spec takes only --skip-bad").add_argument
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
    add(
        "--group",
        metavar="REGEX",
        help="files whose paths give the same match stay in one split: 'patient[0-9]+'; '.+' for no groups",
    )
    add(
        "--class-field",
        metavar="NAME",
        help="the column or property that names a shape's class; `file` for the file's name; `none` for one class",
    )
    add(
        "--objects",
        action="store_true",
        help="the labels are separate objects, as in masks with a number for each cell",
    )
    add("--no-objects", dest="objects", action="store_false", help="a mask's numbers are classes")
    add("--missing-labels", choices=["background", "skip"], help="what an image without a label file is")
    add("--skip-bad", action="store_true", help="go on without the files that have errors")


def add_spacing_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--spacing", metavar="Z,Y,X", help="a voxel's sides in mm, if the files lack them: slices, rows, columns"
    )


def add_caution_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("fewer false alarms, or fewer misses").add_argument
    add("--threshold", type=float, metavar="P", help="how sure a pixel must be to leave the background, from 0 to 1")
    add("--min-size", type=int, metavar="N", help="the fewest pixels in a region; smaller ones become background")


def add_device_flags(parser: argparse.ArgumentParser, *, precision: bool = False, processes: bool = False) -> None:
    parser.add_argument("--device", help="auto (the default), cpu, cuda, cuda:N or mps")
    if processes:
        parser.add_argument("--processes", type=int, metavar="N", help="share the work; on GPUs, one for each")
    if precision:
        parser.add_argument(
            "--precision",
            choices=["auto", "fp32", "bf16", "fp16"],
            help="auto (the default) is what the model was made for; fp32 is exact",
        )
        parser.add_argument("--tta", action="store_true", help="average over flips: slower, and often a little better")


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("more scores").add_argument
    add("--per-image", metavar="FILE.csv", help="write each image's scores")
    add("--boundaries", action="store_true", help="also boundary IoU, HD95 and surface Dice")
    add(
        "--spacing",
        metavar="SIZE",
        help="for those, a pixel's size, or its height and width: 0.5,0.8 (the default is 1); or a voxel's three sides",
    )
    add("--tolerance", type=float, metavar="DISTANCE", help="for surface Dice (the default is two pixels)")


def add_running_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("carrying out the plan").add_argument
    add("--workers", type=int, metavar="N", help="loader processes (the default is 0 on a CPU and 4 on a GPU)")
    add("--micro-batch", type=int, metavar="N", help="the most crops at once (on a GPU the default fits its memory)")
    add("--compile", action="store_true", help="use torch.compile; compiling comes on top of the budget")
    add("--profile", action="store_true", help="say where each stage's time goes")
    add("--no-score", dest="score", action="store_false", help="stop once the model is saved")
    add_device_flags(parser, processes=True)
