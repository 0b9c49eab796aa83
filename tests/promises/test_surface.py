"""The names, arguments, result fields and flags that the user docs show. Run this file to add new ones to surface.txt."""

import argparse
import dataclasses
import inspect
import re
import runpy
import typing
from pathlib import Path

from pydantic import BaseModel

import maskwright
from maskwright import kit
from maskwright.api.flags import DataFlags
from maskwright.cli.parser import _build
from maskwright.inference.model import Model
from maskwright.schema.classes import Class

PINNED = Path(__file__).with_name("surface.txt")
REFERENCE = runpy.run_path(str(PINNED.parents[2] / "docs/site/reference.py"))
SPECIAL = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__contains__", "__fspath__"}


def arguments(function):
    """Each with its place if it can be given by position, and with its default if it has one."""
    own = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for place, item in enumerate(own):
        if item.kind is item.VAR_KEYWORD:
            yield from (f"{name}=" for name in DataFlags.__annotations__) if item.name == "flags" else ["**"]
            continue
        name = {item.KEYWORD_ONLY: "", item.VAR_POSITIONAL: "*"}.get(item.kind, f"{place}:") + item.name
        default = "function" if callable(item.default) else repr(item.default)
        yield name if item.default is item.empty else f"{name}={default}"


def of_class(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from ((name, f".{field.name}") for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    elif kind is not Model and inspect.isfunction(kind.__init__):
        yield from ((name, item) for item in arguments(kind.__init__))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("maskwright")):
        for key in (key for key in vars(base) if not key.startswith("_") or key in SPECIAL):
            member = getattr(kind, key)
            if callable(member) or isinstance(member, property) or key in REFERENCE["documented_names"]():
                yield name, f".{key}"
            if inspect.isfunction(member) and key not in SPECIAL:
                yield from ((f"{name}.{key}", item) for item in arguments(member))


def result_fields(name, kind, seen, *, is_result=True):
    """A record inside a result is listed once, where it first appears."""
    for part in typing.get_args(kind):
        yield from result_fields(name, part, seen, is_result=False)
    if inspect.isclass(kind) and issubclass(kind, BaseModel) and (is_result or kind not in seen):
        seen.add(kind)
        for key in REFERENCE["public_fields"](kind):
            yield name, f".{key}"
            yield from result_fields(f"{name}.{key}", kind.model_fields[key].annotation, seen, is_result=False)
    elif dataclasses.is_dataclass(kind):
        yield from ((name, f".{field.name}") for field in dataclasses.fields(kind) if not field.name.startswith("_"))


def commands():
    return next(item for item in _build()._actions if isinstance(item, argparse._SubParsersAction)).choices


def flags(parser):
    for place, action in enumerate(parser._get_positional_actions()):
        yield f"{place}:{action.metavar}{action.nargs or ''}"
    for action in parser._get_optional_actions():
        form = "" if action.nargs == 0 else " VALUE" + "..." * isinstance(action, argparse._AppendAction)
        yield action.option_strings[-1] + form + " (required)" * action.required
        yield from (f"{action.option_strings[-1]} {choice}" for choice in action.choices or ())


def surface():
    seen = set()
    for module in (maskwright, kit):
        for key in module.__all__:
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            yield module.__name__, f".{key}"
            if inspect.isclass(item):
                yield from of_class(name, item)
                continue
            yield from ((name, argument) for argument in arguments(item))
            if module is maskwright and key != "load":
                yield from result_fields(f"{name}()", inspect.signature(item).return_annotation, seen)
    yield from of_class("maskwright.load()", Model)
    yield from result_fields("maskwright.load().classes", Class, seen, is_result=False)
    for name, parser in commands().items():
        yield from ((f"$ maskwright {name}", flag) for flag in flags(parser))


def pinned():
    rows = (line.split(" | ") for line in PINNED.read_text().splitlines())
    return [(name, item) for name, *items in rows for item in items]


def test_nothing_public_is_removed_or_changed():
    assert not set(pinned()) - set(surface()), "Users' programs rely on these."


def test_nothing_becomes_public_unnoticed():
    assert not set(surface()) - set(pinned()), "Make these private, or run this file to promise them for good."


def test_each_command_is_a_function_that_takes_its_flags_and_has_an_example():
    for name, parser in commands().items():
        taken = {re.sub(r"^\d+:|^\*|=.*", "", item) for item in arguments(getattr(maskwright, name))}
        assert {action.dest for action in parser._actions} - {"help", "json"} <= taken
        example = parser.epilog.split()
        assert example[:3] == ["example:", "maskwright", name]
        parser.parse_args(example[3:])


if __name__ == "__main__":
    rows = {}
    for name, item in dict.fromkeys([*pinned(), *surface()]):  # Items are added, and never removed.
        rows.setdefault(name, []).append(item)
    PINNED.write_text("".join(" | ".join([name, *items]) + "\n" for name, items in rows.items()))
