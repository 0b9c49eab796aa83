"""The reference, from the command line's parser and from signatures and docstrings."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, get_args

import maskwright
from maskwright import kit
from maskwright.api.flags import DataFlags
from maskwright.cli.parser import SUBCOMMANDS, add_command
from maskwright.inference.model import Model
from maskwright.schema.record import Record

_WIDTH = 88
_INDENT = "    "
_ROOT = Path(__file__).parents[2]
_FOR_DEVELOPERS = ("architecture.md", "benchmarks.md", "contributing.md")


@cache
def documented_names() -> frozenset[str]:
    """The words that the user docs set as code. A key of a plan is public only if it is among them."""
    pages = [
        _ROOT / "README.md",
        *(page for page in (_ROOT / "docs").rglob("*.md") if page.name not in _FOR_DEVELOPERS),
    ]
    code = (found for page in pages for _, found in re.findall(r"(```|`)(.*?)\1", page.read_text("utf-8"), re.S))
    return frozenset(re.findall(r"\w+", " ".join(code)))


def commands_page() -> str:
    parts = ["# Commands", "Each is also [a Python function](python.md) of the same name, with the same options."]
    subparsers = argparse.ArgumentParser(prog="maskwright").add_subparsers()
    for command in SUBCOMMANDS:
        parts += [f"## {command.name}", _code(add_command(subparsers, command).format_help())]
    return "\n\n".join(parts)


def python_page() -> str:
    functions = [getattr(maskwright, name) for name in maskwright.__all__]
    parts = ["# Python", "## maskwright", f"`**flags` are {_names(DataFlags.__annotations__)}: see [Data](data.md)."]
    for thing in [*functions, Model]:
        parts += _entry(thing.__name__, thing)
    parts += ["## Results", "Only their fields are public. `--json` prints the same ones."]
    results = [getattr(function, "__annotations__", {}).get("return") for function in functions]
    for record in _records(results):
        parts += [f"### {record.__name__}", _fields(record, public_fields(record))]
    parts.append("## maskwright.kit")
    for name in kit.__all__:
        parts += _entry(f"kit.{name}", getattr(kit, name))
    return "\n\n".join(filter(None, parts))


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if dataclasses.is_dataclass(thing):
        yield _fields(thing, [field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")])
    elif thing not in (Model, maskwright.MaskwrightError):  # Users are handed these, and never make them.
        yield _signature(name, thing)
    yield inspect.getdoc(thing) or ""
    if inspect.isclass(thing):
        yield from _members(thing)


def _members(owner: type) -> Iterator[str]:
    for name, member in inspect.getmembers(owner):
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isfunction(function) and function.__module__.startswith("maskwright")
        if is_ours and not name.startswith("_"):
            yield _code(f".{name}") if isinstance(member, property) else _signature(f".{name}", function)
            yield inspect.getdoc(function) or ""


def _signature(name: str, function: Any) -> str:
    """With defaults, and without annotations, which an editor shows better."""
    bare = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = name + str(inspect.Signature(bare)).replace("Ellipsis", "...")
    return _code(textwrap.fill(text, _WIDTH, subsequent_indent=_INDENT))


def _default(value: Any) -> Any:
    return ... if inspect.isroutine(value) else value


def public_fields(record: type[Record]) -> list[str]:
    is_of_plan = record.__module__.endswith((".plan", ".volume"))
    return [name for name in record.model_fields if not is_of_plan or name in documented_names()]


def _records(results: list[Any]) -> list[type[Record]]:
    """The records in these types, and in those records' fields."""
    found: list[type[Record]] = []
    annotations = list(results)
    while annotations:
        annotation = annotations.pop(0)
        annotations += get_args(annotation)
        if isinstance(annotation, type) and issubclass(annotation, Record) and annotation not in found:
            names = public_fields(annotation)
            found += [annotation] if names else []
            annotations += [annotation.model_fields[name].annotation for name in names]
    return found


def _fields(record: type, names: list[str]) -> str:
    """As the source declares them, each with the docstring that follows it."""
    (definition,) = ast.parse(inspect.getsource(record)).body
    lines = []
    for node, following in itertools.pairwise([*definition.body, None]):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in names:
            lines.append(f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}")
            if isinstance(following, ast.Expr):
                meaning = " ".join(ast.literal_eval(following.value).split())
                lines.append(textwrap.fill(meaning, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT))
    return _code("\n".join(lines))


def _names(names: dict[str, Any]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _code(text: str) -> str:
    return f"```text\n{text.rstrip()}\n```"
