"""From the command line to a function's call. A flag that is not given is left to the function's own default."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from maskwright import __version__
from maskwright.cli.subcommands import SUBCOMMANDS, Subcommand
from maskwright.errors import MaskwrightError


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
        description="Semantic segmentation: a folder of images and labels in; a model, scores and masks out.",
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
