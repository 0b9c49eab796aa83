"""A painting's classes and strokes, and existing masks loaded as strokes. A change is on the disk before anyone sees it."""

import os
import shutil
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.apps.paint.gallery import Gallery, key_of
from maskwright.data.formats.painting import PaintFolder, Strokes, is_same_image, numbered_files, read_strokes
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.io.colors import class_colors, palette
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE, Classes, rgb_as_hex
from maskwright.schema.painting import (
    MAX_BRUSH_LENGTH,
    MAX_NUMBER,
    MAX_VALUE,
    NO_CLASS,
    Mark,
    Origin,
    PaintedClass,
    Painting,
    Patch,
    Stroke,
)
from maskwright.schema.window import blocks
from maskwright.support.console import progress, say
from maskwright.support.files import mark_derived, relative_path, remove_leftovers

MAX_STROKES = 200_000
_PATCH_SIDE = 2048


def check_folder(folder: PaintFolder, images: Path) -> None:
    """Refuse an --out that cannot take a painting, before anything is written to it."""
    if folder.folder.resolve() == images.resolve():
        raise FileError(folder.folder, "is the folder of the images, which is never changed. Choose another --out.")
    others = set(folder.folder.glob("[!.]*")) - {folder.strokes}
    if others and not folder.exists():
        raise FileError(folder.folder, "holds other files, and no painting. Give --out a new or empty folder.")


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
        self._ids = {stroke.id for stroke in self._strokes.values()}
        self._by_image: dict[str, list[int]] = defaultdict(list)

        mark_derived(folder.folder)
        folder.strokes.mkdir(exist_ok=True)
        remove_leftovers(folder.strokes)
        for number, name in found.images.items():
            self._place(number, name, found)
        self.warnings = list(found.warnings)
        self._save(self.painting.replace(images=relative_path(gallery.folder.resolve(), folder.folder.resolve())))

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

    def add_class(self, name: str | None = None, color: str | None = None) -> PaintedClass:
        with self._lock:
            number = len(self.painting.classes) + 1
            if number > MAX_NUMBER:
                raise MaskwrightError(f"A painting can have {MAX_NUMBER} classes. Rename one that you do not need.")
            names, colors = ({getattr(one, field) for one in self.painting.active} for field in ("name", "color"))
            free_names = (f"class {place}" for place in range(number, 3 * MAX_NUMBER))
            free_colors = map(rgb_as_hex, class_colors(len(colors) + 1))
            added = PaintedClass(
                number=number,
                name=name or next(one for one in free_names if one not in names),
                color=color or next(one for one in free_colors if one not in colors),
            )
            self._save(self.painting.replace(classes=(*self.painting.classes, added)))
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

    def change_class(self, number: int, **changes: Any) -> None:
        with self._lock:
            classes = (one.replace(**changes) if one.number == number else one for one in self.painting.classes)
            self._save(self.painting.replace(classes=tuple(classes)))

    def add(self, key: str, mark: Mark, patches: Sequence[Patch] = (), origin: Origin = "hand") -> None:
        if mark.tool == "brush" and mark.length > MAX_BRUSH_LENGTH:
            raise MaskwrightError(f"A stroke can be {MAX_BRUSH_LENGTH:,} pixels long. Paint it in several.")
        gallery = self._gallery
        painted_on = gallery.fingerprint(key)
        stroke = Stroke(
            **dict(mark),
            image=gallery.name(key),
            bands=gallery.band_files(key),
            size=gallery.size(key),
            patches=tuple(patches),
            origin=origin,
        )
        with self._lock:
            if mark.id in self._ids:
                return
            if mark.number not in {NO_CLASS, *(one.number for one in self.painting.classes)}:
                raise MaskwrightError("There is no such class. Reload the page.")
            if len(self._strokes) >= MAX_STROKES:
                raise MaskwrightError(f"A painting can have {MAX_STROKES:,} strokes. Start another with a new --out.")
            for number in self.undone_last(key):
                self._write(number, self._strokes[number].replace(discarded=True))
            number = self._last_number = self._last_number + 1
            known = self._fingerprints.get(stroke.image)
            if known is None or not is_same_image(known, painted_on):
                painted_on.save(self.folder.fingerprint_file(number))
                self._fingerprints[stroke.image] = painted_on
            self._write(number, stroke)
            self._ids.add(mark.id)
            self._by_image[key].append(number)

    def _write(self, number: int, stroke: Stroke) -> None:
        stroke.save(self.folder.stroke_file(number))
        self._strokes[number] = stroke
        self.version += 1

    def undo(self, key: str) -> None:
        with self._lock:
            for number, stroke in list(self.of_image(key).items())[-1:]:
                self._write(number, stroke.replace(undone=True))

    def redo(self, key: str) -> None:
        with self._lock:
            for number in self.undone_last(key)[:1]:
                self._write(number, self._strokes[number].replace(undone=False))

    def undone_last(self, key: str) -> list[int]:
        """The strokes that can be redone, since nothing was painted after them."""
        with self._lock:
            last = max(self.of_image(key), default=0)
            return [n for n in self._by_image.get(key, ()) if n > last and not self._strokes[n].discarded]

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
    return Mark(id=uuid.uuid4().hex, tool="fill")


def numbers_of(classes: Classes, store: Store) -> list[int]:
    """Each class's number in the painting. Those that it lacks are added to it."""
    _require_distinct(classes.names)
    colors = (rgb_as_hex(rgba) if rgba[3] else "#606060" for rgba in palette(classes))
    values = [item.value if item.value in range(MAX_VALUE + 1) else None for item in classes.items]
    if classes.reading == "color" and classes.background != IGNORE:
        values[classes.background] = 0
    found = zip(classes.names, colors, values, strict=True)
    return [
        store.loaded_class(name, color, None if value is None else int(value)).number for name, color, value in found
    ]


def _require_distinct(names: Sequence[str]) -> None:
    spellings = Counter(name.casefold() for name in names)
    alike = [name for name in names if spellings[name.casefold()] > 1]
    if alike:
        raise MaskwrightError(
            f"The classes {some(alike)} differ only in case, so a painting would merge them. Rename them with --classes."
        )


def load_labels(catalog: Catalog, store: Store, gallery: Gallery) -> None:
    """Store the mask of each image that has never been painted on, as one fill."""
    keys = {sources.path: key for key, sources in gallery.sources.items()}
    samples = [one for one in catalog.samples if one.image in keys and not store.has_had_strokes(keys[one.image])]
    if not samples:
        return
    numbers = np.array([*numbers_of(catalog.classes, store), NO_CLASS], np.uint8)  # IGNORE picks the last.
    with progress("Loading labels", len(samples)) as advance:
        for sample in samples:
            with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
                windows = blocks(sample.height, sample.width, _PATCH_SIDE)
                patches = [Patch.of(numbers[reader.labels(window)], window) for window in windows]
            store.add(keys[sample.image], new_fill(), patches, "model" if sample.is_model_made else "file")
            advance()
    say(f"Loaded the labels of {count(len(samples), 'image')}.")
    if catalog.objects is not None:
        say(
            "  warning: a painting holds classes alone, so objects that touch have become one. Keep your own labels for counting."
        )
