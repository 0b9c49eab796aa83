"""A painting's classes, strokes and history.

A change replaces one file, and is on the disk before anyone sees it. So a kill leaves all of it, or nothing.
"""

import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.apps.paint.gallery import Gallery, key_of
from maskwright.apps.paint.history import History
from maskwright.data.formats.painting import PaintFolder, Strokes, is_same_image, numbered_files, read_strokes
from maskwright.errors import FileError, MaskwrightError
from maskwright.io.colors import class_colors
from maskwright.schema.classes import rgb_as_hex
from maskwright.schema.painting import (
    MAX_BRUSH_LENGTH,
    MAX_NUMBER,
    MAX_OBJECTS,
    NO_CLASS,
    ClassChange,
    Mark,
    Origin,
    PaintedClass,
    Painting,
    Patch,
    Step,
    Stroke,
)
from maskwright.support.codecs import histogram
from maskwright.support.files import mark_derived, relative_path, remove_leftovers

MAX_STROKES = 200_000


def check_folder(folder: PaintFolder, images: Path) -> None:
    """Refuse an --out that cannot take a painting, before anything is written to it."""
    if folder.folder.resolve() == images.resolve():
        raise FileError(folder.folder, "is the folder of the images, which is never changed. Choose another --out.")
    others = set(folder.folder.glob("[!.]*")) - {folder.strokes}
    if others and not folder.exists():
        raise FileError(folder.folder, "contains other files, and no painting. Give --out a new or empty folder.")


class Store:
    """A painting's classes and strokes, in memory and in its folder. Any thread may use it."""

    def __init__(self, folder: PaintFolder, gallery: Gallery) -> None:
        self.folder, self._gallery = folder, gallery
        self._lock = threading.RLock()
        self.version = time.time_ns() // 10**6
        """It grows with each change, and from one server to the next."""
        self.painting = Painting.load(folder.painting) if folder.exists() else Painting(images="")
        self._last_number = max([*numbered_files(folder.strokes), *numbered_files(folder.fingerprints)], default=0)
        self._check_images()
        found = read_strokes(folder, gallery.folder)
        self._strokes, self._fingerprints = found.stored, found.fingerprints
        self._last_number = max([self._last_number, *(one.number for one in self.painting.changes)])
        self._last_object = max((max(one.new_objects, default=0) for one in self._strokes.values()), default=0)
        self._keys: dict[int, str] = {}
        self._by_image: dict[str, list[int]] = defaultdict(list)

        mark_derived(folder.folder)
        folder.strokes.mkdir(exist_ok=True)
        remove_leftovers(folder.strokes)
        for number, name in found.images.items():
            self._place(number, name, found)
        self.warnings = list(found.warnings)
        self.history = History()
        """Strokes that are set aside are in no tab's."""
        for number, stroke in self._strokes.items():
            self.history.note(number, stroke if self._keys.get(number) in gallery.sources else stroke.replace(tab=""))
        for change in self.painting.changes:
            self.history.note(change.number, change)
        images = relative_path(gallery.folder.resolve(), folder.folder.resolve())
        if images != self.painting.images:
            self._save(self.painting.replace(images=images))

    def _place(self, number: int, name: str, found: Strokes) -> None:
        """An image's first stroke that has no fingerprint gets that of the image as it is now."""
        key, stroke, gallery = key_of(name), self._strokes[number], self._gallery
        if key not in gallery.sources:
            if not stroke.undone:
                found.warn(gallery.folder / name, "This image has strokes, and is not in the folder. Put it back.")
        elif key not in self._by_image and number in found.painted_on:
            gallery.expect(key, found.painted_on[number])
        elif key not in self._by_image:
            with suppress(FileError):  # The page says so when that image is opened.
                if gallery.size(key) == stroke.size:
                    gallery.fingerprint(key).save(self.folder.fingerprint_file(number))
                    self._fingerprints.setdefault(name, gallery.fingerprint(key))
        self._by_image[key].append(number)
        self._keys[number] = key

    def _check_images(self) -> None:
        """They may have moved, but strokes must not come to lie on others of the same names."""
        before = Path(os.path.normpath(self.folder.folder.resolve() / self.painting.images))
        if self._last_number and before.is_dir() and not before.samefile(self._gallery.folder):
            raise FileError(
                self.folder.folder, f"is a painting of the images in {before}. Pass those, or another --out."
            )

    def _save(self, painting: Painting) -> None:
        painting.save(self.folder.painting)
        self.painting = painting
        self.version += 1

    def add_class(self, name: str | None = None, color: str | None = None, step: Step | None = None) -> PaintedClass:
        """With a `step`, here and below, the change enters that tab's history."""
        with self._lock:
            ever = (*self.painting.classes, *(change.after for change in self.painting.changes))
            number = max((one.number for one in ever), default=0) + 1
            if number > MAX_NUMBER:
                raise MaskwrightError(f"A painting can have {MAX_NUMBER} classes. Rename one that you do not need.")
            active = self.painting.active
            names, colors = {one.name.casefold() for one in active}, {one.color for one in active}
            free_names = (f"class {place}" for place in range(len(self.painting.classes) + 1, 3 * MAX_NUMBER))
            free_colors = map(rgb_as_hex, class_colors(len(colors) + 1))
            added = PaintedClass(
                number=number,
                name=name or next(one for one in free_names if one not in names),
                color=color or next(one for one in free_colors if one not in colors),
            )
            self._set_class(None, added, step)
            return added

    def loaded_class(self, name: str, color: str, value: int | None) -> PaintedClass:
        """The painted class for a class of masks or of a model. It is added if there is none."""
        found = [
            one
            for one in self.painting.classes
            if name.casefold() in (one.name.casefold(), (one.loaded_as or "").casefold())
        ]
        if found:
            return min(found, key=lambda one: one.deleted)
        added = self.add_class(name, color)
        self.change_class(added.number, loaded_as=name, value=value)
        return added

    def class_of(self, number: int) -> PaintedClass:
        found = next((one for one in self.painting.classes if one.number == number), None)
        if found is None:
            raise MaskwrightError("There is no such class. Reload the page.")
        return found

    def change_class(self, number: int, step: Step | None = None, **changes: Any) -> None:
        with self._lock:
            before = self.class_of(number)
            if (after := before.replace(**changes)) != before:
                self._set_class(before, after, step)

    def _set_class(self, before: PaintedClass | None, after: PaintedClass, step: Step | None) -> None:
        change = ClassChange(**dict(step), number=self._last_number + 1, before=before, after=after) if step else None
        self._write_class(after.number, after, change)

    def _write_class(self, number: int, new: PaintedClass | None, change: ClassChange | None) -> None:
        classes = {one.number: one for one in self.painting.classes} | {number: new}
        changes = {one.number: one for one in (*self.painting.changes, change) if one}
        kept = tuple(filter(None, map(classes.get, sorted(classes))))
        self._save(self.painting.replace(classes=kept, changes=tuple(changes.values())))
        if change:
            self._last_number = max(self._last_number, change.number)
            self.history.note(change.number, change)

    def new_ids(self, how_many: int) -> tuple[int, ...]:
        """For the `new_objects` of the next stroke."""
        if self._last_object + how_many > MAX_OBJECTS:
            raise MaskwrightError(f"A painting can have {MAX_OBJECTS:,} objects. Start another with a new --out.")
        return tuple(range(self._last_object + 1, self._last_object + how_many + 1))

    def with_new_ids(self, patches: Sequence[Patch]) -> tuple[list[Patch], tuple[int, ...]]:
        """Patches whose objects have any numbers, which they share, with new ids instead; and those ids."""
        found = np.unique(np.concatenate([[0], *(histogram(one.unpacked_objects())[0] for one in patches)]))
        ids = np.array([0, *self.new_ids(len(found) - 1)])
        renumbered = [
            Patch.of(one.unpacked(), one.window, ids[np.searchsorted(found, one.unpacked_objects())])
            if one.objects
            else one
            for one in patches
        ]
        return renumbered, tuple(ids[1:].tolist())

    def add(self, key: str, mark: Mark, patches: Sequence[Patch] = (), origin: Origin = "hand", **more: Any) -> None:
        """`more` are further fields of the stroke."""
        if mark.tool == "brush" and mark.length > MAX_BRUSH_LENGTH:
            raise MaskwrightError(f"A stroke can be {MAX_BRUSH_LENGTH:,} pixels long. Paint it in several.")
        gallery = self._gallery
        painted_on = gallery.fingerprint(key)
        stroke = Stroke(
            **dict(mark) | more,
            image=gallery.name(key),
            bands=gallery.band_files(key),
            size=gallery.size(key),
            patches=tuple(patches),
            origin=origin,
        )
        with self._lock:
            if mark.number != NO_CLASS:
                self.class_of(mark.number)
            if len(self._strokes) >= MAX_STROKES:
                raise MaskwrightError(f"A painting can have {MAX_STROKES:,} strokes. Start another with a new --out.")
            number = self._last_number = self._last_number + 1
            known = self._fingerprints.get(stroke.image)
            if known is None or not is_same_image(known, painted_on):
                painted_on.save(self.folder.fingerprint_file(number))
                self._fingerprints[stroke.image] = painted_on
            self._write(number, stroke)
            self._last_object = max([self._last_object, *stroke.new_objects])
            self._by_image[key].append(number)
            self._keys[number] = key

    def _write(self, number: int, stroke: Stroke) -> None:
        stroke.save(self.folder.stroke_file(number))
        self._strokes[number] = stroke
        self.history.note(number, stroke)
        self.version += 1

    def toggle(self, number: int, by: str) -> None:
        """Undo or redo a step, `by` the action of that id. What another tab has set in a class since then stays."""
        with self._lock:
            step = self.history.steps[number]
            step = step.replace(
                undone=not step.undone, undone_after=self._last_number, toggled_by=(*step.toggled_by, by)
            )
            if isinstance(step, Stroke):
                self._write(number, step)
            elif step.before is None:
                self._write_class(step.after.number, None if step.undone else step.after, step)
            else:
                old, new = (step.after, step.before) if step.undone else (step.before, step.after)
                now = self.class_of(old.number)
                changes = {field: getattr(new, field) for field, value in old if value == getattr(now, field)}
                self._write_class(now.number, now.replace(**changes), step)

    def image_of(self, number: int) -> str | None:
        """The key of the image that a step lies on. A change of a class has none."""
        return self._keys.get(number)

    def of_image(self, key: str) -> dict[int, Stroke]:
        """The image's strokes that are not undone, by number."""
        with self._lock:
            return {n: self._strokes[n] for n in self._by_image.get(key, ()) if not self._strokes[n].undone}

    def painted(self) -> dict[str, dict[int, Stroke]]:
        with self._lock:
            found = {key: self.of_image(key) for key in self._by_image if key in self._gallery.sources}
        return {key: strokes for key, strokes in found.items() if strokes}

    def has_had_strokes(self, key: str) -> bool:
        return key in self._by_image

    def copy_to(self, copy: PaintFolder) -> None:
        """Take a snapshot, so that painting can go on while a model trains."""
        with self._lock:
            shutil.copytree(self.folder.strokes, copy.strokes)
            if self.folder.fingerprints.is_dir():
                shutil.copytree(self.folder.fingerprints, copy.fingerprints)
            images = relative_path(self._gallery.folder.resolve(), copy.folder.resolve())
            self.painting.replace(images=images).save(copy.painting)


def new_fill() -> Mark:
    return Mark(tool="fill")
