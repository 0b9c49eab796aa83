"""The `labels` and `pairs` of a spec file, and the path patterns that name their files.

`{word}` and `*` stand for any part of one file's or folder's name, and the same `{word}` for the same text. `{{`, `}}`
and `{*}` are those characters themselves.
"""

import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from maskwright.data import notes
from maskwright.data.formats.shapes import FORMATS
from maskwright.data.listing import is_litter, noun_of
from maskwright.data.loader import MASK_FORMATS, PAINTING, WITHOUT_FILES
from maskwright.data.spec.nodes import Node
from maskwright.errors import FileError, count
from maskwright.schema.classes import MAX_CLASSES, Reading, code_of
from maskwright.schema.spec import Cutout, LabelFile, LabelFormat, LabelSpec, Legend, Numbered, Pair, Planes

Fields = dict[str, str]
"""What each `{word}` stands for."""
CLASS = "class"
"""The field that names the class of a label file."""
_TOKEN = re.compile(r"(\{\{|\}\}|\{\*\}|\{[^\W\d]\w*\}|\*)")
_ESCAPES = {"{": "{{", "}": "}}", "*": "{*}"}
_ESCAPED = {escaped: character for character, escaped in _ESCAPES.items()}
NAMED_FORMATS = ("legend", "layers", "segments", PAINTING)
"""With the formats of shapes, those whose labels give their classes by name and not by value."""
_LIST_IMAGES = [name for name, one in FORMATS.items() if one.lists_images]
_SEVERAL_FILES = ("layers", "vectors", "imagej")
_KEYS_OF_FORMAT = {
    "planes": ("planes", "complete"),
    "legend": ("names",),
    "numbered": ("by_region",),
    "run-lengths": ("run_column", "run_starts", "run_order"),
}
_OPTIONAL = ("by_region", "objects", "class_field")


def escape(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))


def fields_in(pattern: str) -> set[str]:
    """The words of its fields, and `*` if it has that."""
    return {token.strip("{}") for token in _TOKEN.findall(pattern) if token not in _ESCAPED}


def fill(pattern: str, fields: Fields) -> str:
    """The pattern with these fields settled."""
    return _TOKEN.sub(lambda token: escape(fields[token[0][1:-1]]) if token[0][1:-1] in fields else token[0], pattern)


def literal(pattern: str) -> str:
    return _TOKEN.sub(lambda token: _ESCAPED.get(token[0], token[0]), pattern)


def matching(pattern: str, names: Sequence[str]) -> Iterator[tuple[str, Fields]]:
    """Among sorted names. Where a name fits in several ways, the earlier fields take as much as they can."""
    parts, start, seen = [], None, set()
    pieces = _TOKEN.split(pattern)
    for place, piece in enumerate(pieces):
        if place % 2 == 0 or piece in _ESCAPED:
            parts.append(re.escape(_ESCAPED[piece] if place % 2 else piece))
            continue
        start = literal("".join(pieces[:place])) if start is None else start
        word = piece.strip("{}")
        parts.append("[^/]*" if piece == "*" else f"(?P={word})" if word in seen else f"(?P<{word}>[^/]+)")
        seen.add(word)
    start = literal(pattern) if start is None else start
    expression = re.compile("".join(parts))
    for index in range(bisect_left(names, start), len(names)):
        if not names[index].startswith(start):
            return
        if match := expression.fullmatch(names[index]):
            yield names[index], match.groupdict()


class Folders:
    """Finds the paths that fit a pattern, and lists each folder once. Hidden and system files fit no field."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[Path, list[str]] = {}

    def path(self, pattern: str) -> Path:
        """Of a pattern without fields."""
        return Path(os.path.normpath(self.root / literal(pattern)))

    def find(self, pattern: str) -> list[tuple[Path, Fields]]:
        """Those that exist, sorted."""
        levels = pattern.split("/")
        first = next((depth for depth, level in enumerate(levels) if fields_in(level)), None)
        if first is None:
            return [(path, {})] if os.path.lexists(path := self.path(pattern)) else []
        start = "".join(f"{level}/" for level in levels[:first])
        found = [
            (path, fields | later)
            for name, fields in matching(levels[first], self._list(self.path(start)))
            for path, later in self.find(
                start + "/".join([escape(name), *(fill(one, fields) for one in levels[first + 1 :])])
            )
        ]
        return sorted(found, key=lambda item: str(item[0]))

    def _list(self, folder: Path) -> list[str]:
        if folder not in self._names:
            try:
                names = os.listdir(folder) if folder.is_dir() else []
            except OSError as error:
                raise FileError(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None
            self._names[folder] = sorted(name for name in names if not is_litter(name))
        return self._names[folder]


def select_names(pattern: str, names: Sequence[str]) -> list[str]:
    """The sorted names that fit, in the order in which people count: `f2` before `f10`."""

    def counted(name: str) -> list[tuple[int, str]]:
        return [(int(run), "") if run.isdecimal() else (-1, run) for run in re.findall(r"\d+|\D+", name)]

    return sorted((name for name, _ in matching(pattern, names)), key=counted)


def label_format(node: Node | None, reading: Reading, void: tuple[int, ...]) -> LabelFormat:
    """`reading` and `void` are those of masks that number objects."""
    if node is None:
        return LabelFormat()
    stated = node if node.is_text else node.get("format")
    if stated is None:
        raise node.fault("lacks the key `format`. Add it.")
    name = stated.choice((*MASK_FORMATS, PAINTING, *FORMATS))
    known = ["format", *_KEYS_OF_FORMAT.get(name, ())]
    known += ["objects"] if name in (*FORMATS, "layers", "segments", PAINTING) else []
    known += ["class_field"] if name in FORMATS and FORMATS[name].tables else []
    required = [key for key in known[1:] if key not in _OPTIONAL]
    if node.is_text and required:
        raise node.fault(f"needs more for this format. Write it with the keys format, {', '.join(required)}.")
    keys = {} if node.is_text else replace(node, key=f"the format {name}").mapping(known, required)

    settings = LabelFormat(
        name,
        _mask_form(name, keys, reading, void),
        objects=name == "numbered" or ("objects" in keys and keys["objects"].flag()),
        class_field=tuple(item.text() for item in keys["class_field"].items()) if "class_field" in keys else (),
    )
    if name != "run-lengths":
        return settings
    starts: tuple[Literal["0", "1", "gaps"], ...] = ("0", "1", "gaps")
    orders: tuple[Literal["columns", "rows"], ...] = ("columns", "rows")
    return replace(
        settings,
        run_column=keys["run_column"].text(),
        run_starts=keys["run_starts"].choice(starts),
        run_order=keys["run_order"].choice(orders),
    )


def _mask_form(
    name: str, keys: Mapping[str, Node], reading: Reading, void: tuple[int, ...]
) -> Planes | Legend | Numbered | Cutout | None:
    if name == "planes":
        return Planes(keys["planes"].whole(2, MAX_CLASSES), keys["complete"].flag())
    if name == "numbered":
        return Numbered(reading, void, "by_region" in keys and keys["by_region"].flag())
    if name == "legend":
        entries = keys["names"].entries()
        own: Reading = "color" if any(key.text().startswith("#") for key, _ in entries) else "index"
        names = {code_of(key.value(own)): value.text() for key, value in entries}
        if len(names) < len(entries):
            raise keys["names"].fault("gives a value twice. Keep one.")
        return Legend(tuple(names.items()), own)
    return Cutout() if name == "cutout" else None


class FilePattern(NamedTuple):
    pattern: str
    name: str | None = None
    """Of the file's class, or of its band."""


class Expansion(NamedTuple):
    pairs: list[Pair]
    lacking: dict[Path, str]
    """The images that lack a file, each with that file's path or pattern."""
    orphans: list[Path]
    """Files that fit the pattern of the labels, and no image."""


@dataclass(frozen=True)
class PairPattern:
    """One item of `pairs`."""

    format: LabelFormat
    image: str
    labels: tuple[FilePattern, ...] = ()
    band_files: tuple[FilePattern, ...] = ()
    key: str | None = None

    @property
    def anchor(self) -> str:
        """The pattern by which images are found."""
        return self.band_files[0].pattern if self.band_files else self.image

    def expand(self, folders: Folders) -> Expansion:
        found = Expansion([], {}, [])
        for first, fields in folders.find(self.anchor):
            image = folders.path(fill(self.image, fields)) if self.band_files else first
            bands = tuple((name or "", folders.path(fill(pattern, fields))) for pattern, name in self.band_files)
            labels = [(folders.find(fill(pattern, fields)), name) for pattern, name in self.labels]
            lacking = [str(path) for _, path in bands if not path.exists()]
            lacking += [
                literal(fill(one.pattern, fields))
                for one, (paths, _) in zip(self.labels, labels, strict=True)
                if not paths
            ]
            if lacking:
                found.lacking[image] = lacking[0]
                continue
            files = tuple(LabelFile(path, own.get(CLASS, name)) for paths, name in labels for path, own in paths)
            key = image.name if self.key is None else literal(fill(self.key, fields))
            found.pairs.append(
                Pair(image, LabelSpec(self.format, files, key if self.format.name in _LIST_IMAGES else None), bands)
            )
        return self._without_labels_as_images(found, folders)

    def shared_by_chance(self, pairs: Iterable[Pair]) -> Path | None:
        """With `{name}_*.png`, the file `a_1_x.png` would be a label of both `a` and `a_1`; `a.png` of all images."""
        fields = {word for one in self.labels for word in fields_in(one.pattern)}
        is_for_many = self.format.name in ("vectors", PAINTING, *_LIST_IMAGES)
        has_own, has_open = bool(fields - {"*", CLASS}), bool(fields & {"*", CLASS})
        if not (has_open if has_own else not is_for_many):
            return None
        uses = Counter(file.path for pair in pairs for file in pair.label.files)
        return next((path for path, images in uses.items() if images > 1), None)

    def _without_labels_as_images(self, found: Expansion, folders: Folders) -> Expansion:
        """`a_mask.png` fits `{name}.png` too."""
        used = {file.path for pair in found.pairs for file in pair.label.files}
        patterns = [pattern for pattern, _ in self.labels if fields_in(pattern) & fields_in(self.anchor)]
        fitting = {path for pattern in patterns for path, _ in folders.find(pattern)}
        return Expansion(
            [pair for pair in found.pairs if pair.image not in used],
            {image: file for image, file in found.lacking.items() if image not in used and image not in fitting},
            sorted(fitting - used - {pair.image for pair in found.pairs}),
        )


def read_pairs(node: Node, format_of: Callable[[Node | None], LabelFormat]) -> tuple[Pair, ...]:
    """Sorted by image. `format_of` gives an item's format from its own `labels`. A missing file is an error in the notes."""
    folders = Folders(notes.root())
    pairs: dict[Path, Pair] = {}
    orphans = []
    for item in node.items():
        keys = item.mapping(("image", "label", "band_files", "key", "labels", "exclude", "missing_labels"), ["image"])
        pattern = _pair_pattern(item, keys, format_of(keys.get("labels")))
        found, spare = _pairs_of(item, keys, pattern, folders)
        orphans.append((item, spare))
        for pair in found:
            if pairs.setdefault(pair.image, pair) is not pair:
                raise item.fault(f"names {notes.name(pair.image)} a second time. `exclude` it from one of the two.")
    used = files_of_pairs(pairs.values())
    for item, spare in orphans:
        if unused := [path for path in spare if path not in used]:
            remedy = "Add the images, or `exclude` the labels."
            notes.error("unpaired", f"{count(len(unused), 'label')} of {item.place} with no image. {remedy}", *unused)
    if not pairs:
        raise notes.stop(
            "layout", f"No pair of {node.place} is usable. Its paths start from {notes.root()}, the `root`."
        )
    return tuple(pairs[image] for image in sorted(pairs, key=str))


def files_of_pairs(pairs: Iterable[Pair]) -> set[Path]:
    return {path for pair in pairs for path in (pair.image, *(file.path for file in pair.label.files))}


def path_pattern(node: Node) -> str:
    return node.text().replace("\\", "/")


def _pair_pattern(item: Node, keys: Mapping[str, Node], settings: LabelFormat) -> PairPattern:
    def files(node: Node, kind: str) -> Iterator[FilePattern]:
        for one in node.items():
            if one.is_text and kind == CLASS:
                yield FilePattern(path_pattern(one))
            else:
                named = one.mapping((kind, "file"), (kind, "file"))
                yield FilePattern(path_pattern(named["file"]), named[kind].text())

    name = settings.name
    pattern = PairPattern(
        settings,
        path_pattern(keys["image"]),
        tuple(files(keys["label"], CLASS)) if "label" in keys else (),
        tuple(files(keys["band_files"], "band")) if "band_files" in keys else (),
        keys["key"].text() if "key" in keys else None,
    )
    if bool(pattern.labels) == (name in WITHOUT_FILES):
        raise item.fault("needs either a `label`, or `labels: none` if its images are all background.")
    if pattern.key and name not in _LIST_IMAGES:
        raise keys["key"].fault(f"is for a file that labels many images, and the format is {name}. Delete it.")
    known = fields_in(pattern.anchor) - {"*"}
    for text in (
        pattern.key or "",
        *([pattern.image] if pattern.band_files else ()),
        *(one.pattern for one in pattern.band_files),
    ):
        if fields_in(text) - known:
            raise item.fault(
                f"has `*` or a field in {text} that {pattern.anchor} does not determine. Use the same fields."
            )
    if CLASS in known:
        raise keys["image"].fault("has the field {class}, which is for label files. Rename it.")
    is_one_file = len(pattern.labels) <= 1 and all(
        not one.name and fields_in(one.pattern) <= known for one in pattern.labels
    )
    if not is_one_file and name not in _SEVERAL_FILES:
        remedy = (
            f"Give one path with the image's fields, or take a format of several files: {', '.join(_SEVERAL_FILES)}."
        )
        raise keys["label"].fault(f"may name several files, and a label in the format {name} is one. {remedy}")
    for one in pattern.labels:
        if unknown := fields_in(one.pattern) - {*known, "*", CLASS}:
            raise keys["label"].fault(
                f"has the field {{{min(unknown)}}}, which the image's path lacks. Use the image's, or `*`."
            )
    return pattern


def _pairs_of(
    item: Node, keys: Mapping[str, Node], pattern: PairPattern, folders: Folders
) -> tuple[list[Pair], list[Path]]:
    """With the label files that fit no image of this item."""
    pairs, lacking, orphans = pattern.expand(folders)
    if not pairs and not lacking:
        if fields_in(pattern.anchor):
            raise keys["image"].fault(f"matches no file in {notes.root()}. Check it, and the spec's `root`.")
        message = f"This image of {item.place} does not exist. Add it, or take it out of the spec."
        notes.error("unpaired", message, folders.path(pattern.anchor))
        notes.leave_out("missing image(s)", folders.path(pattern.image))

    excluded = set()
    by_name = {notes.name(path): path for path in (*(pair.image for pair in pairs), *lacking, *orphans)}
    names = sorted(by_name)
    for one in keys["exclude"].items() if "exclude" in keys else ():
        fitting = select_names(path_pattern(one), names)
        excluded |= {by_name[name] for name in fitting}
        if not fitting:
            notes.warn("spec", f"{one.place} excludes {one.text()}, which is no file of these pairs. Fix or delete it.")
    notes.leave_out("file(s) that the spec excludes", *excluded)
    notes.leave_out(f"{noun_of([*lacking])}(s) without a label", *lacking)
    notes.leave_out("label(s) without an image", *orphans)
    pairs = [pair for pair in pairs if pair.image not in excluded]

    rule = keys["missing_labels"].choice(("background", "skip")) if "missing_labels" in keys else None
    if rule and pattern.band_files:
        raise keys["missing_labels"].fault("cannot be combined with `band_files`. Use `exclude`, or `labels: none`.")
    lacking = {image: file for image, file in lacking.items() if image not in excluded}
    if rule == "background":
        pairs += [Pair(image, LabelSpec(LabelFormat("none"), ())) for image in lacking]
    if rule and lacking:
        fate = "taken for all background" if rule == "background" else "not used"
        notes.assume(
            f"{count(len(lacking), 'image')} without a label file: {fate}, as {keys['missing_labels'].place} says."
        )
    for image, file in () if rule else lacking.items():
        remedy = "Add it, `exclude` the image, or set `missing_labels` there."
        notes.error("unpaired", f"{item.place} needs {file} for this image, and it does not exist. {remedy}", image)

    if shared := pattern.shared_by_chance(pairs):
        raise keys["label"].fault(
            f"gives {notes.name(shared)} to several images. Use the image's fields, or list these pairs one by one."
        )
    return pairs, [path for path in orphans if path not in excluded]
