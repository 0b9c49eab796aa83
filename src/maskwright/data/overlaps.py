"""Classes that overlap (multi-label): their Classes, how they match a model's, and when `check` asks about them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from maskwright.data import notes
from maskwright.data.align import Aligned
from maskwright.data.facts import MaskFacts, SampleFacts
from maskwright.data.text import fold
from maskwright.errors import count, some
from maskwright.io.combinations import classes_at
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import (
    IGNORE,
    MAX_COMBINATIONS,
    Class,
    Classes,
    code_of,
    is_placeholder,
)
from maskwright.schema.sample import Label
from maskwright.schema.spec import Layers, Planes, Segments

Members = Mapping[int, Collection[int] | None]
"""For each code, the indices of its classes, or None for no label."""
MUCH_OVERLAP = 0.15
"""The fraction of a class's pixels that it shares with others. Less is slivers."""
_MIN_IMAGES_OF_SHAPES = 3
_MIN_FRACTION_OF_SHAPES = 0.1


def overlapping_classes(base: Classes, items: Sequence[Class], members: Members, *, is_label_map: bool) -> Classes:
    """`base` says how the files are read. A code 0 that is not listed has no class."""
    if not items:
        raise notes.stop("classes", "The labels have no class left. Check --ignore and --masks.")
    sets = {code: None if found is None else tuple(sorted(found)) for code, found in ({0: ()} | dict(members)).items()}
    known = _in_order(found for found in sets.values() if found is not None)
    places = {found: place for place, found in enumerate(known)}
    values = [item.value for item in items]
    keeps_values = len(set(values)) == len(values) and all(isinstance(value, int) and value > 0 for value in values)
    if not keeps_values:
        items = [item.replace(value=value) for value, item in enumerate(items, 1)]
    are_nested = all(sets.get(code_of(items[found[-1]].value)) == found for found in known[1:])
    classes = base.replace(
        items=items,
        table={code: IGNORE if found is None else places[found] for code, found in sorted(sets.items())},
        combinations=known,
        nested=is_label_map and keeps_values and are_nested,
        palette=False,
    )
    return classes.replace(void=classes.flattened().void)


def _in_order(found: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    return sorted({(), *found}, key=lambda members: (len(members), members))


def members_of(classes: Classes) -> Members:
    sets = classes.combinations or [(index,) for index in range(len(classes))]
    return {code: None if label == IGNORE else sets[label] for code, label in classes.table.items()}


def as_overlapping(classes: Classes, *, is_label_map: bool, members: Members | None = None) -> Classes:
    """Ordinary classes without their background. With `members`, a code can stand for several of them."""
    kept = classes.shown()
    sets = {
        code: None if found is None else {kept.index(index) for index in found if index in kept}
        for code, found in (members or members_of(classes)).items()
    }
    return overlapping_classes(classes, [classes.items[index] for index in kept], sets, is_label_map=is_label_map)


def with_found_combinations(classes: Classes, masks: Iterable[MaskFacts]) -> Classes:
    """With a label index for each combination that the labels hold."""
    if classes.combinations is None:
        return classes
    met = (classes_at(classes, codes) for codes in {tuple(one) for mask in masks for one in mask.combinations})
    new = {found for found in met if isinstance(found, tuple)}.difference(classes.combinations)
    if len(classes.combinations) + len(new) > MAX_COMBINATIONS:
        message = f"The classes overlap in over {MAX_COMBINATIONS:,} combinations, the limit. Use fewer classes."
        raise notes.stop("classes", message)
    return classes.replace(combinations=(*classes.combinations, *_in_order(new)[1:]))


def follows_model(options: DataOptions, model: Classes | None) -> DataOptions:
    """With `overlapping` as the model has it. What does not go with that is refused."""
    if model and options.overlapping not in (None, model.overlap):
        kind, flag = ("overlap", "no-overlapping") if model.overlap else ("do not overlap", "overlapping")
        raise notes.stop(
            "classes", f"The model's classes {kind}, and its data is read the same way. Leave out --{flag}."
        )
    options = options.replace(overlapping=model.overlap) if model else options
    clashes = {"--objects": options.objects, "--anomaly": options.anomaly, "--partial-labels": options.partial_labels}
    if options.overlapping and (flags := [flag for flag, passed in clashes.items() if passed]):
        remedy = "Leave it out." if model else "Leave it out, or pass --no-overlapping for one class in each pixel."
        raise notes.stop("classes", f"{flags[0]} cannot be combined with classes that overlap. {remedy}")
    return options


def is_scored_class(text: str, model: Classes) -> bool:
    return fold(text) in map(fold, model.names)


def align_overlapping(
    data: Classes, model: Classes, scanned: Collection[SampleFacts], ignore: Sequence[str], *, is_stated: bool
) -> Aligned:
    """The model's classes, with the data's combinations. `is_stated`: a flag or a file says that these may overlap."""
    are_label_maps = not any(facts.mask.combinations for facts in scanned)
    held = held_classes(data, (facts.mask for facts in scanned))
    return align_held(data, model, held, ignore, are_label_maps=are_label_maps, is_stated=is_stated)


def align_held(
    data: Classes, model: Classes, held: set[int], ignore: Sequence[str], *, are_label_maps: bool, is_stated: bool
) -> Aligned:
    """`held` are the indices of the data's classes that have pixels."""
    has_regions = _has_regions(data)
    if are_label_maps and not (has_regions or data.drawn) and _are_regions(model):
        notes.assume("Mask values belong to the same regions as in training.")
        matches = _as_in_training(data, model)
    else:
        matches = _by_name(data, model)
        if are_label_maps and not (is_stated or has_regions) and any(len(one) > 1 for one in model.combinations or ()):
            message = (
                "The model's classes overlap, and these labels have one class in each pixel. Give a mask for each "
                "class, or state each class's values in a spec. If nothing overlaps in these images, pass --overlapping."
            )
            raise notes.stop("classes", message)

    ignored = {index for index, name in enumerate(model.names) if fold(name) in map(fold, ignore)}
    extra = [data.names[index] for index in sorted(held - matches.keys())]
    unmatched = set(range(len(model))).difference(ignored, *(found or () for found in matches.values()))
    lacking = some(model.names[index] for index in sorted(unmatched))
    if extra and (unmatched or are_label_maps):
        message = (
            f"The classes differ. No match for: {some(extra, 12)}. Classes of the model: {some(model.names, 30)}. To say which "
            "is which, give --classes a table of `value,name,to`, where `to` is one of those, or `background`."
        )
        raise notes.stop("classes", message)
    if extra:
        notes.assume(f"The model has no class {some(extra, 12)}, so those labels are not used.")
    if unmatched:
        message = f"The labels never name {lacking}, so every prediction of it is a false positive."
        notes.warn("classes", f"{message} If it was not labelled, name it with --ignore.")

    members: dict[int, Collection[int] | None] = {}
    for code, own in members_of(data).items():
        found = [matches.get(index, ()) for index in own or ()]
        members[code] = None if own is None or None in found else {index for one in found for index in one or ()}
    classes = overlapping_classes(data, model.items, members, is_label_map=False)
    met = {tuple(sorted({at for index in own for at in matches.get(index) or ()})) for own in data.combinations or ()}
    known = classes.combinations or ()
    classes = classes.replace(nested=model.nested, combinations=(*known, *_in_order(met.difference(known))[1:]))
    return Aligned(classes, frozenset(ignored))


def _has_regions(classes: Classes) -> bool:
    """Whether one code stands for several classes."""
    return any(len(found or ()) > 1 for found in members_of(classes).values())


def _are_regions(classes: Classes) -> bool:
    return not classes.drawn and (classes.nested or _has_regions(classes))


def _as_in_training(data: Classes, model: Classes) -> Members:
    """For each class of a label map that has a value of the training masks. A name of another class speaks against it."""
    trained = members_of(model) if (data.reading == "color") == (model.reading == "color") else {}
    values = {index: code_of(item.value) for index, item in enumerate(data.items)}
    if data.reading == "color":
        values = {min(found): code for code, found in members_of(data).items() if found}
    by_value = {index: trained[value] for index, value in values.items() if value in trained}
    for index, name in enumerate(map(fold, data.names)):
        namesakes = {at for at, other in enumerate(model.names) if fold(other) == name and not name.isdecimal()}
        if namesakes and namesakes.isdisjoint(by_value.get(index) or ()):
            by_value[index] = trained.get(code_of(model.items[min(namesakes)].value)) or namesakes
    return by_value


def _by_name(data: Classes, model: Classes) -> Members:
    """By the model's names, or those that its labels had. Those without a name go by their order, unless we made that up."""
    trained = members_of(model)
    named = {fold(name): trained[code] for name, code in model.drawn.items() if code in trained}
    named |= {fold(name): (index,) for index, name in enumerate(model.names)}
    matches = {index: named[name] for index, name in enumerate(map(fold, data.names)) if name in named}
    ours, theirs = data.flattened(), model.flattened()
    if len(data) != len(model) or (model.drawn and len(model) > 1):
        return matches
    for index, (item, other) in enumerate(zip(data.items, model.items, strict=True)):
        is_unnamed = is_placeholder(item, ours) or (is_placeholder(other, theirs) and not data.drawn)
        if index not in matches and is_unnamed and (index,) not in matches.values():
            matches[index] = (index,)
    return matches


def held_classes(classes: Classes, masks: Iterable[MaskFacts]) -> set[int]:
    """The indices of those that have pixels."""
    codes: set[int] = set()
    for mask in masks:
        with suppress(ValueError):  # Counting names the file and the cause.
            codes.update(*mask.combinations or [mask.codes_as(classes.reading).tolist()])
    members = members_of(classes)
    return {index for code in codes for index in members.get(code) or ()}


def tell_of_combinations(classes: Classes, pixels: np.ndarray, scanned: Iterable[SampleFacts]) -> None:
    """`pixels` are by label index."""
    membership = classes.membership[:-1].astype(np.float64)
    both = np.triu(membership.T @ (membership * pixels[:, None]), 1)
    shared = {(first, second): int(both[first, second]) for first, second in np.argwhere(both).tolist()}
    shown = _shown(shared, classes, classes.by_class(pixels))
    notes.assume(f"Classes may overlap, and each is learned separately: {shown or 'here none do'}.")
    if not shown and all(facts.label.is_plain_mask or facts.is_empty for facts in scanned):
        message = "These masks have one value in each pixel, so no classes overlap, and the background is none of them."
        notes.warn("overlap", f"{message} To make a class of several values, list them under its `from` in a spec.")


def _shown(shared: Mapping[tuple[int, int], int], classes: Classes, areas: np.ndarray) -> str:
    """The pairs that overlap most."""
    found = []
    for pair, pixels in shared.items():
        smaller, larger = sorted(pair, key=areas.__getitem__)
        found.append((min(pixels / areas[smaller], 1), classes.names[smaller], classes.names[larger]))
    return some((f"{part:.0%} of {one} lies in {other}" for part, one, other in sorted(found, reverse=True)), 3)


def settle_overlaps(labels: Sequence[tuple[Label, MaskFacts, np.ndarray]], classes: Classes, *, may_ask: bool) -> None:
    """For labels with one class in each pixel, each with its pixels by class. Slivers go to what is on top, and more is a question.

    Shapes are often drawn over each other to show what is in front. So they are asked about only where a class lies in
    others in many of the images, or is mostly hidden under larger ones, and else named in a warning.
    """
    shared: Counter[tuple[int, int]] = Counter()
    inside: dict[int, list[Label]] = defaultdict(list)
    areas, contested, hidden = np.zeros((3, len(classes)), np.int64)
    for label, mask, visible in labels:
        own, own_areas = Counter[tuple[int, int]](), visible.copy()  # By the class on top and the one below.
        for top, below, number in mask.overlaps:
            pair = classes.table.get(top, IGNORE), classes.table.get(below, IGNORE)
            if pair[0] != pair[1] and min(pair) >= 0 and classes.background not in pair:
                own[pair] += number
                own_areas[pair[1]] += number
        in_larger: Counter[int] = Counter()
        for pair, number in own.items():
            smaller = min(sorted(pair), key=own_areas.__getitem__)
            in_larger[smaller] += number
            hidden[smaller] += number * (smaller == pair[1])
            shared[min(pair), max(pair)] += number
        for index, number in in_larger.items():
            contested[index] += number
            inside[index] += [label] * (number >= MUCH_OVERLAP * int(own_areas[index]))
        areas += own_areas

    much = [index for index in inside if contested[index] >= MUCH_OVERLAP * areas[index]]
    are_shapes = any(label.shapes is not None for label, _, _ in labels)
    fewest = max(_MIN_IMAGES_OF_SHAPES, _MIN_FRACTION_OF_SHAPES * len(labels)) if are_shapes else 0
    usual = [index for index in much if len(inside[index]) >= fewest or 2 * hidden[index] > areas[index]]
    named = usual or much
    shown = _shown({pair: number for pair, number in shared.items() if set(pair) & set(named)}, classes, areas)
    if much and may_ask:
        message = (
            f"Classes overlap: {shown}. If a pixel can have several classes, pass --overlapping. "
            "If it has only the one that is smaller or drawn on top, pass --no-overlapping."
        )
        files = inside[max(named, key=contested.__getitem__)][0].files[:4]
        if any(isinstance(label.form, Layers) for label, _, _ in labels):
            message += " If they are two people's masks of one class, choose one with --masks."
        if usual:
            raise notes.stop("ambiguous", message, *files)
        notes.warn("overlap", f"{message} For now, the shape on top wins.", *files)
    if any(isinstance(label.form, Layers | Planes | Segments) for label, _, _ in labels):
        decided = count(sum(shared.values()), "pixel") + (f": {shown}" if much else "")
        notes.assume(f"Where classes overlap, the smaller region wins. That decides {decided}.")
    elif much and not may_ask:
        notes.assume(f"Where classes overlap, the shape on top wins: {shown}.")
