"""Writing a dataset spec as short YAML. A pattern is written only where it is found to name exactly the same files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from maskwright.data import notes
from maskwright.data.listing import spread_over
from maskwright.data.overlaps import members_of
from maskwright.data.spec.pairs import (
    CLASS,
    Fields,
    FilePattern,
    Folders,
    PairPattern,
    escape,
    fields_in,
    files_of_pairs,
    select_names,
)
from maskwright.data.spec.reading import (
    SPEC_FORMAT,
    TRANSPARENT_WORD,
    bands_of_first_image,
    default_color,
    default_void,
)
from maskwright.data.text import fold, read_text
from maskwright.errors import FileError, count
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import (
    BACKGROUNDS,
    IGNORE,
    IGNORE_NAME,
    TRANSPARENT,
    Classes,
    Value,
    is_background,
    value_of,
)
from maskwright.schema.spec import DatasetSpec, Groups, LabelFormat, Legend, Names, Numbered, Pair, Planes
from maskwright.support.files import atomic, suffix_of

Tree = dict[str, Any]
_EXAMPLES_TRIED = 3
_MIN_IN_A_PATTERN = 2
_WIDTH = 110
_REMARKS = {
    "root": "The paths below start from this folder.",
    "pairs": "{name} stands for the same text in each path of a pair, and * for any text.",
    "classes": "`value` is what predicted masks contain. `from` lists what the labels contain for a class, where that differs.",
    "overlapping": "Whether a pixel can have several classes.",
    "ignore": "These mean: no label.",
    "splits": "An image in no split is trained on. Without a val split, a fixed rule holds some of those out.",
    "groups": "The images of each stay in one split.",
    "copies": "Each shows one image.",
    "series": "Slices or frames, in their order.",
    "mosaics": "Adjoining tiles, in their order across the map.",
    "partial_labels": "These were never labelled for some class, so their background is no label.",
}


def save_spec(catalog: Catalog, path: Path) -> None:
    """A file with other content is never replaced, since a person may have edited it."""
    path = Path(os.path.abspath(path))
    text = _spec_text(catalog, path.parent)
    if path.exists() and read_text(path) != text:
        raise FileError(path, "exists, and contains something else. Delete it, or give --write-spec another name.")
    with atomic(path) as temporary:
        temporary.write_text(text, "utf-8")


def _spec_text(catalog: Catalog, folder: Path) -> str:
    spec = catalog.spec
    name_of = partial(notes.name, folder=spec.root)
    names = sorted(name_of(pair.image) for pair in spec.pairs)
    formats = Counter(pair.label.format for pair in spec.pairs if pair.label.files)
    usual = max(formats, key=formats.__getitem__, default=LabelFormat())
    are_together = folder.is_relative_to(spec.root) or (
        spec.root.is_relative_to(folder) and folder != Path(folder.anchor)
    )
    tree = {
        "format": SPEC_FORMAT,
        "root": Path(os.path.relpath(spec.root, folder) if are_together else spec.root).as_posix(),
        "labels": _format_tree(usual),
        "pairs": _pair_trees(spec, usual),
        "bands": _bands_tree(spec),
        "spacing": list(spec.spacing or ()),
        "overlapping": spec.overlapping,
        **_class_trees(spec.classes, usual),
        "splits": {
            split: _shortened([name for name in names if spec.splits.get(name) == split], names)
            for split in dict.fromkeys(("train", "val", "test", *spec.splits.values()))
            if split in spec.splits.values()
        },
        "groups": catalog.options.group or [_shortened(one, names) for one in _beyond_runs(spec.related)],
        "copies": [_shortened(one, names) for one in spec.related.copies],
        **{key: [_in_order(one, names) for one in getattr(spec.related, key)] for key in ("series", "mosaics")},
        "partial_labels": _shortened(sorted(spec.partial_labels), names) if spec.partial_labels else [],
    }
    lines = [
        "# How Maskwright reads this data. Any command takes this file in place of the folder, and guesses nothing."
    ]
    faulty = {name for problem in catalog.problems if problem.severity == "error" for name in problem.files}
    if faulty:
        lines.append(f"# `check` found errors in {count(len(faulty), 'file')}, and their pairs are not in it.")
    for key, value in tree.items():
        if value not in ([], {}, None):
            lines += [f"\n# {_REMARKS[key]}"] if key in _REMARKS else []
            lines.append(
                yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_WIDTH).rstrip()
            )
    if not spec.splits:
        lines.append(f"\n# {_REMARKS['splits']}\n# splits:\n#   val: [NAME, PATTERN]")
    return "\n".join(lines) + "\n"


class _Dumper(yaml.SafeDumper):
    """Lists of plain values and classes go on one line, and nothing is an alias."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict | list) for item in sequence))

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        return super().represent_mapping(tag, mapping, "value" in mapping or "file" in mapping or 0 in mapping)


def _format_tree(settings: LabelFormat) -> Tree | str:
    form = settings.form
    tree: Tree = {"format": settings.name}
    if isinstance(form, Planes):
        tree |= {"planes": form.count, "complete": form.complete}
    elif isinstance(form, Legend):
        tree["names"] = {value_of(code, form.reading): name for code, name in form.names}
    elif isinstance(form, Numbered):
        tree["by_region"] = form.by_region
    if settings.class_field:
        tree["class_field"] = _one_or_list(settings.class_field)
    if settings.run_column:
        starts = int(settings.run_starts) if settings.run_starts.isdecimal() else settings.run_starts
        tree |= {"run_column": settings.run_column, "run_starts": starts, "run_order": settings.run_order}
    if settings.objects and not isinstance(form, Numbered):
        tree["objects"] = True
    return tree if len(tree) > 1 else settings.name


def _one_or_list(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)


def _bands_tree(spec: DatasetSpec) -> Tree:
    bands, first = spec.bands, bands_of_first_image(spec.pairs)
    tree: Tree = {"count": bands.count, "dtype": bands.dtype}
    if bands.names or first.names:
        tree["names"] = list(bands.names)
    if bands.scaling is not None and (bands.scaling or bands.scaling != first.scaling or bands.count != first.count):
        tree["scaling"] = [list(pair) for pair in bands.scaling]
    if bands.chosen != tuple(range(bands.count)):
        tree["use"] = [position + 1 for position in bands.chosen]
    if spec.ct_bands:
        tree["ct"] = [position + 1 for position in sorted(spec.ct_bands)]
    return tree


def _class_trees(classes: Classes, usual: LabelFormat) -> Tree:
    """Classes that overlap are listed after a background, which has what is in none of them."""
    members = members_of(classes)
    listed = classes.flattened() if classes.overlap else classes
    sources: dict[int, list[Value]] = defaultdict(list)

    def add(code: int, source: Value) -> None:
        found = members[code]
        for index in [IGNORE] if found is None else [index + classes.overlap for index in found] or [0]:
            sources[index].append(source)

    if classes.drawn:
        spelled = {fold(name): name for name in classes.drawn if name != IGNORE_NAME}
        for name in spelled.values():
            add(classes.drawn[name], name)
        if classes.table.get(0) == IGNORE and not any(map(is_background, spelled)):
            sources[IGNORE].append(BACKGROUNDS[0])
    else:
        for code in classes.table:
            add(code, TRANSPARENT_WORD if code == TRANSPARENT else value_of(code, classes.reading))

    items = []
    for index, item in enumerate(listed.items):
        one: Tree = {"name": item.name, "value": item.value}
        if item.color != default_color(item.value, index):
            one["color"] = item.color
        if classes.drawn:
            implied = [] if is_background(item.name) else [fold(item.name)]
            is_implied = [fold(str(name)) for name in sources[index]] == implied
        else:
            is_implied = sources[index] == [item.value]
        if not is_implied:
            one["from"] = sources[index]
        items.append(one)

    reading, ignored = classes.reading, sources[IGNORE]
    if isinstance(usual.form, Numbered):
        reading = usual.form.reading
        ignored = [value_of(code, reading) for code in (*(code for code in ignored if code == 0), *usual.form.void)]
    is_usual = reading == ("color" if isinstance(listed.items[0].value, str) else "index")
    return {
        "classes": items,
        "ignore": ignored,
        "read_by": None if is_usual else reading,
        "snap": classes.snap or None,
        "write_palette": classes.palette or None,
        "write_void": None if classes.overlap or classes.void == default_void(classes) else classes.void,
    }


def _beyond_runs(related: Groups) -> list[Names]:
    """A series, a mosaic or a set of copies is a group without saying so."""
    implied = {frozenset(names) for names in (*related.series, *related.mosaics, *related.copies)}
    return [names for names in related.groups if frozenset(names) not in implied]


def _glob(names: Sequence[str]) -> str | None:
    """`a/e1_x.png` and `b/e2_x.png` give `*/e*_x.png`."""
    if len(names) < _MIN_IN_A_PATTERN or len({name.count("/") for name in names}) > 1:
        return None
    levels = []
    for level in zip(*(name.split("/") for name in names), strict=True):
        start, end = _common_ends(level)
        levels.append(escape(level[0]) if len(set(level)) == 1 else f"{escape(start)}*{escape(end)}")
    return "/".join(levels)


def _common_ends(names: Sequence[str]) -> tuple[str, str]:
    """The start and the end that all have, without cutting a word or a number."""
    start = re.sub(r"[^\W_]+$", "", os.path.commonprefix(list(names)))
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
    return start, re.sub(r"^[^\W_]+", "", end)


def _shortened(chosen: Sequence[str], names: Sequence[str]) -> list[str]:
    """Patterns and names for just the `chosen` among the sorted `names`: one for all, or else for each folder."""
    wanted = set(chosen)

    def exact(some_names: Sequence[str]) -> list[str]:
        pattern = _glob(some_names)
        return [pattern] if pattern and wanted.issuperset(select_names(pattern, names)) else []

    by_folder = defaultdict(list)
    for name in chosen:
        by_folder[name.rpartition("/")[0]].append(name)
    return exact(chosen) or [text for found in by_folder.values() for text in exact(found) or map(escape, found)]


def _in_order(run: Sequence[str], names: Sequence[str]) -> list[str]:
    """As `_shortened`, where the order counts."""
    stretches = groupby(run, key=lambda name: re.sub(r"\d+(?=\D*$)", "", name))
    texts = [text for _, stretch in stretches for text in _shortened(list(stretch), names)]
    is_same = [name for text in texts for name in select_names(text, names)] == list(run)
    return texts if is_same else list(map(escape, run))


def _pair_trees(spec: DatasetSpec, usual: LabelFormat) -> list[Tree]:
    """Pairs of one kind get one pattern; or else those of each folder do; or else they are listed."""
    folders, used = Folders(spec.root), files_of_pairs(spec.pairs)
    trees = []

    def kind_of(pair: Pair) -> Hashable:
        label = tuple({len(file.path.parts) for file in pair.label.files})
        return pair.label.format, len(pair.image.parts), suffix_of(pair.image), label

    def place_of(pair: Pair) -> Hashable:
        return pair.image.parent, *(file.path if pair.label.key else file.path.parent for file in pair.label.files[:1])

    for alike in _buckets(spec.pairs, kind_of):
        whole = _as_pattern(alike, folders, used)
        for near in [alike] if whole else _buckets(alike, place_of):
            found = whole or _as_pattern(near, folders, used)
            for pattern, excluded in [found] if found else [(_pattern_of(pair, {}, folders), []) for pair in near]:
                trees.append(_pair_tree(pattern, excluded, usual))
    return trees


def _buckets(pairs: Iterable[Pair], key: Callable[[Pair], Hashable]) -> list[list[Pair]]:
    found = defaultdict(list)
    for pair in pairs:
        found[key(pair)].append(pair)
    return list(found.values())


def _pair_tree(pattern: PairPattern, excluded: list[str], usual: LabelFormat) -> Tree:
    tree: Tree = {"image": pattern.image}
    if pattern.band_files:
        tree["band_files"] = [{"band": name, "file": file} for file, name in pattern.band_files]
    if pattern.labels:
        files = [{CLASS: name, "file": file} if name else file for file, name in pattern.labels]
        tree["label"] = files[0] if len(files) == 1 and isinstance(files[0], str) else files
    if pattern.key is not None:
        tree["key"] = pattern.key
    if pattern.format != usual:
        tree["labels"] = _format_tree(pattern.format)
    return tree | ({"exclude": excluded} if excluded else {})


def _relative(path: Path, folders: Folders) -> str:
    return (path.relative_to(folders.root) if path.is_relative_to(folders.root) else path).as_posix()


def _with_fields(text: str, fields: Fields) -> str:
    """The pattern that gives this text with these fields. Longer values are found first."""
    words = {value: word for word, value in reversed(fields.items())}
    if not words:
        return escape(text)
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})", text)
    return "".join(f"{{{words[piece]}}}" if place % 2 else escape(piece) for place, piece in enumerate(pieces))


def _pattern_of(pair: Pair, fields: Fields, folders: Folders) -> PairPattern:
    def of(path: Path) -> str:
        return _with_fields(_relative(path, folders), fields)

    key = pair.label.key
    return PairPattern(
        pair.label.format,
        of(pair.image),
        tuple(FilePattern(of(path), name) for path, name in pair.label.files),
        tuple(FilePattern(of(path), name) for name, path in pair.band_files),
        None if key is None or key == pair.image.name else _with_fields(key, fields),
    )


def _as_pattern(pairs: list[Pair], folders: Folders, used: set[Path]) -> tuple[PairPattern, list[str]] | None:
    """A pattern, and the few other files that it must exclude. `used` are the files of all of the spec's pairs."""
    if len(pairs) < _MIN_IN_A_PATTERN:
        return None
    names = [_relative(pair.image, folders) for pair in pairs]
    narrow = _image_pattern(names, _common_ends)
    # Files that are added later may start and end otherwise. A pattern that itself gives the class must not take them.
    if all(pair.label.files and not any(file.class_name for file in pair.label.files) for pair in pairs):
        for ends in (lambda level: ("", suffix_of(Path(level[0]))), lambda level: ("", _common_ends(level)[1])):
            wide = _image_pattern(names, ends)
            if wide[0] != narrow[0] and (found := _with_labels(*wide, pairs, folders, used)) and not found[1]:
                return found
    return _with_labels(*narrow, pairs, folders, used)


def _with_labels(
    image: str, fields: list[Fields], pairs: list[Pair], folders: Folders, used: set[Path]
) -> tuple[PairPattern, list[str]] | None:
    longest_first = sorted(zip(pairs, fields, strict=True), key=lambda item: -sum(map(len, item[1].values())))
    tried = set()
    for pair, own in spread_over(longest_first, _EXAMPLES_TRIED) if all(all(one.values()) for one in fields) else ():
        plain = replace(_pattern_of(pair, own, folders), image=image)
        for labels in _label_patterns(plain.labels, pairs):
            pattern = replace(plain, labels=labels)
            if pattern not in tried and (excluded := _exclusions(pattern, pairs, folders, used)) is not None:
                return pattern, excluded
            tried.add(pattern)
    return None


def _image_pattern(
    names: list[str], ends_of_files: Callable[[Sequence[str]], tuple[str, str]]
) -> tuple[str, list[Fields]]:
    """With a field for what varies in each level of the paths, and each name's values of those."""
    levels = list(zip(*(name.split("/") for name in names), strict=True))
    words: dict[tuple[str, ...], str] = {}
    parts = []
    for level in reversed(levels):
        if len(set(level)) == 1:
            parts.append(escape(level[0]))
            continue
        start, end = _common_ends(level) if parts else ends_of_files(level)
        values = tuple(name[len(start) : len(name) - len(end)] for name in level)
        word = words.setdefault(values, "name" if not words else "folder" if len(words) == 1 else f"folder{len(words)}")
        parts.append(f"{escape(start)}{{{word}}}{escape(end)}")
    fields = [{word: values[index] for values, word in words.items()} for index in range(len(names))]
    return "/".join(reversed(parts)), fields


def _label_patterns(labels: tuple[FilePattern, ...], pairs: list[Pair]) -> Iterator[tuple[FilePattern, ...]]:
    """Ways to name all files of such a label, the shortest first."""
    names = {file.class_name for pair in pairs for file in pair.label.files}
    if len(names) > 1 and labels and labels[0].name:
        with_class = labels[0].pattern.replace(escape(labels[0].name), f"{{{CLASS}}}")
        yield (FilePattern(with_class),)
        yield (FilePattern(re.sub(r"\d+(?=\.\w+$)", "*", with_class)),)
    if len(names) == 1 and any(len(pair.label.files) > 1 for pair in pairs):
        folder, slash, file = labels[0].pattern.rpartition("/")
        start = file[: file.rindex("}") + 1] if "}" in file else ""
        yield (FilePattern(f"{folder}{slash}{start}*{Path(file).suffix}", labels[0].name),)
    if len({len(pair.label.files) for pair in pairs}) == 1:
        yield labels


def _exclusions(pattern: PairPattern, pairs: list[Pair], folders: Folders, used: set[Path]) -> list[str] | None:
    """None unless the pattern gives all of the pairs, and fewer other files."""
    texts = [pattern.image, pattern.key or "", *(one.pattern for one in (*pattern.labels, *pattern.band_files))]
    if any(fields_in(text) - {"*", CLASS} - fields_in(pattern.anchor) for text in texts):
        return None
    found = pattern.expand(folders)
    wanted = set(pairs)
    if not wanted.issubset(found.pairs) or pattern.shared_by_chance(pairs):
        return None
    name_of = partial(notes.name, folder=folders.root)
    others = sorted(
        map(
            name_of,
            (*(pair.image for pair in found.pairs if pair not in wanted), *found.lacking, *(set(found.orphans) - used)),
        )
    )
    excluded = _shortened(others, sorted([*others, *(name_of(pair.image) for pair in pairs)]))
    return excluded if len(excluded) < len(pairs) else None
