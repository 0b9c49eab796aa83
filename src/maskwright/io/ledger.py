"""Which files in a folder `predict` wrote, and from what."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maskwright.errors import FileError
from maskwright.io.output_names import NUMBERED_MASKS, class_folders, numbered_suffix
from maskwright.schema.classes import Classes
from maskwright.support.files import DERIVED, check_version, digest, relative_path

_LEDGER = ".maskwright-masks"
_FORMAT = 1
OF_OBJECTS = "objects"
"""Follows the model in an Origin, if the polygons and overlays are those of objects."""


class Origin(NamedTuple):
    """What a file was made from."""

    model: str = ""
    image: str = ""
    """Differs whenever the image's content does."""
    path: str = ""

    def is_same_input(self, other: "Origin") -> bool:
        """An image stays the same input when it is moved, or when it is edited in place."""
        return self.image == other.image or self.path == other.path

    def has_model(self, identity: str) -> bool:
        """Whether the mask is this model's, whatever was written beside it."""
        return self.model.partition(OF_OBJECTS)[0] == identity.partition(OF_OBJECTS)[0]

    def gives_same_output(self, other: "Origin") -> bool:
        return self.model == other.model and self.image == other.image


class WrittenMask(NamedTuple):
    origins: list[Origin]
    """Those that gave this very file. If it was edited, the one that it last had."""
    is_edited: bool


class _Entry(NamedTuple):
    origin: Origin
    digest: str
    """Of the file as it was written."""
    mask: str
    """For the mask of one of the classes that overlap: the name that an ordinary mask of its image would have."""


def _digest(path: Path) -> str:
    """Of a file, or of a Zarr's."""
    return digest(*sorted(filter(Path.is_file, path.rglob("*")))) if path.is_dir() else digest(path)


def _real(path: Path) -> Path:
    """Unlike `resolve`, this takes a link to itself too."""
    return Path(os.path.realpath(path))


class Ledger:
    """Which files in a folder are our own, unchanged. Anything else there may be someone's labels."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder = folder.resolve()
        # On a network disk, two processes cannot append to one file.
        self._file = self._folder / f"{_LEDGER}-{rank}.jsonl"
        self._entries: dict[Path, list[_Entry]] = {}
        self._classes: dict[str, Classes] = {}
        if folder.is_dir():
            for path in folder.glob(f"{_LEDGER}-*.jsonl"):
                self._read(path)

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / f"{_LEDGER}-0.jsonl").is_file()

    @classmethod
    def around(cls, folder: Path) -> "Ledger":
        """That of the folder, or of the nearest one above it that has one."""
        return cls(next(filter(cls.is_in, (folder, *folder.parents)), folder))

    def _read(self, path: Path) -> None:
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):  # A line that a kill cut short.
                fields = json.loads(line)
                check_version(path, fields["format"], _FORMAT)
                if "classes" in fields:
                    self._classes[fields["model"]] = Classes.model_validate(fields["classes"])
                    continue
                entry = _Entry(Origin(*fields["origin"]), fields["digest"], fields.get("mask", ""))
                self._entries.setdefault(Path(os.path.normpath(self._folder / fields["name"])), []).append(entry)

    def lists(self, path: Path) -> bool:
        return bool(self._entries) and _real(path) in self._entries

    def origins(self, target: Path) -> list[Origin]:
        """Nothing, unless `target` is there as we wrote it."""
        if not self.lists(target) or not target.exists():
            return []
        content = _digest(target)
        return [entry.origin for entry in self._entries[_real(target)] if entry.digest == content]

    def masks(self) -> dict[str, WrittenMask]:
        """Those that are still there, by their names. The masks of an image's classes that overlap count as one."""
        found = {}
        for path, entries in self._entries.items():
            name = self.name_of(path)
            is_beside_masks = not entries[-1].origin.model or (self._folder / name.partition("/")[0] / DERIVED).exists()
            if path.exists() and not is_beside_masks:
                origins, name = self.origins(path), entries[-1].mask or name
                if name not in found or not origins:
                    found[name] = WrittenMask(origins or [entries[-1].origin], is_edited=not origins)
        return found

    def name_of(self, path: Path) -> str:
        """Its path from the folder."""
        return relative_path(path.parent.resolve() / path.name, self._folder)

    def numbered_mask(self, mask: Path) -> Path | None:
        """The one that was written with this mask, if neither has changed since."""
        if not self.lists(mask) or not _real(mask).is_relative_to(self._folder):
            return None
        relative = _real(mask).relative_to(self._folder)
        numbered = self._folder / NUMBERED_MASKS / relative.with_suffix(numbered_suffix(relative.suffix))
        return numbered if set(self.origins(mask)) & set(self.origins(numbered)) else None

    def check_replaceable(self, target: Path, origin: Origin) -> list[Origin]:
        """Raise unless `target` is missing, or is our own unchanged file for this input. Return its origins."""
        if not target.exists():
            return []
        origins = self.origins(target)
        if any(origin.is_same_input(earlier) for earlier in origins):
            return origins
        if origins:
            cause = f"belongs to another image, {origins[-1].path}"
        elif self.lists(target):
            cause = "was changed after `predict` wrote it"
        else:
            cause = "exists and is not from `predict`"
        raise FileError(target, f"{cause}. Choose another --out, or pass --overwrite.")

    def is_current(self, target: Path, origin: Origin) -> bool:
        """Whether `target` was made from this model and image. Raises if it is a file that must not be replaced."""
        return any(origin.gives_same_output(earlier) for earlier in self.check_replaceable(target, origin))

    def add(self, target: Path, origin: Origin, content: Path, mask: str = "") -> None:
        """List `target` before the file `content` gets that name, so that no kill leaves a file that is not listed."""
        fields = {"name": self.name_of(target), "origin": origin, "digest": _digest(content)}
        self._append(fields | ({"mask": mask} if mask else {}))

    def check_layout(self, classes: Classes) -> None:
        """Raise if another model left files where this one writes none, since they would contradict its masks."""

        def layout(of: Classes | None) -> set[str]:
            if not of or not of.overlap:
                return {"", "/"}
            return {*class_folders(of), *["/"] * of.nested}

        own, models = layout(classes), {entries[-1].origin.model for entries in self._entries.values()}
        others = {model for model in models if model and not layout(self._classes.get(model)) <= own}
        for path, entries in self._entries.items() if others else ():
            if entries[-1].origin.model in others and path.exists():
                cause = "is from a model whose masks lie in other folders than this one's. Choose another --out."
                raise FileError(path, cause)

    def add_model(self, model: str, classes: Classes) -> None:
        """Keep what the values in a model's masks mean, so that `score` can match them by name."""
        if model not in self._classes:
            self._classes[model] = classes
            self._append({"model": model, "classes": classes.model_dump(mode="json")})

    def classes_of(self, masks: Iterable[Path]) -> Classes | None:
        """Those of the model that wrote all of these masks, whether or not they were edited since."""
        models = {self._entries[_real(mask)][-1].origin.model if self.lists(mask) else "" for mask in masks}
        found = [self._classes.get(model) for model in models]
        return found[0] if found and all(classes == found[0] for classes in found) else None

    def _append(self, fields: dict[str, object]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as stream:
            stream.write("\n" + json.dumps({"format": _FORMAT, **fields}))
