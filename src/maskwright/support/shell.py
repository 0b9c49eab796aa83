"""Commands for people to paste into a shell."""

import shlex
from collections.abc import Iterator
from pathlib import Path


def command_line(*words: str | Path, **options: object) -> str:
    """`maskwright`, the words, and a flag for each option that is not None. Quoted for a POSIX shell."""
    flags = [word for name, value in options.items() for word in _flag(name.replace("_", "-"), value)]
    return shlex.join(["maskwright", *map(str, words), *flags])


def _flag(name: str, value: object) -> Iterator[str]:
    if value is None:
        return
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flag(name, item)
    elif str(value).startswith("-"):  # Apart, it would be taken for a flag.
        yield f"--{name}={value}"
    else:
        yield from (f"--{name}", str(value))
