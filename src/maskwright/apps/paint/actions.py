"""All that the page can do to a painting. An action is one step in its tab's history, or is refused and changes nothing."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from maskwright.apps.paint.export import write_labels
from maskwright.apps.paint.gallery import Gallery, key_of
from maskwright.apps.paint.history import label_of
from maskwright.apps.paint.ink import Ink
from maskwright.apps.paint.objects import Objects, cut_off
from maskwright.apps.paint.rendering import DisplaySettings, Renderer
from maskwright.apps.paint.store import Store
from maskwright.errors import MaskwrightError
from maskwright.schema.painting import (
    NO_CLASS,
    ClassChange,
    Id,
    Mark,
    Number,
    ObjectId,
    Origin,
    Patch,
    Points,
    Step,
    Stroke,
)
from maskwright.schema.record import Record
from maskwright.schema.window import Window

_MAX_MERGED = 1000


class _Paint(Record):
    kind: Literal["stroke"]
    mark: Mark
    display: DisplaySettings = DisplaySettings()
    object: ObjectId | None = None
    """That it adds to."""


class _Outline(Record):
    kind: Literal["outline"]
    number: Annotated[Number, Field(gt=NO_CLASS)]
    patch: Patch
    object: ObjectId | None = None
    """Whose pixels it replaces."""


class _Accept(Record):
    kind: Literal["accept"]
    window: Window


class _Delete(Record):
    kind: Literal["delete-object"]
    object: ObjectId


class _Merge(Record):
    kind: Literal["merge-objects"]
    objects: Annotated[tuple[ObjectId, ...], Field(max_length=_MAX_MERGED)]


class _Split(Record):
    kind: Literal["split-object"]
    object: ObjectId
    points: Annotated[Points, Field(min_length=2)]


class _Reclass(Record):
    kind: Literal["reclass-object"]
    object: ObjectId
    number: Annotated[Number, Field(gt=NO_CLASS)]


class _ChangeClass(Record):
    kind: Literal["class"]
    number: int
    name: str | None = None
    color: str | None = None
    deleted: bool | None = None


class _Plain(Record):
    kind: Literal["new-class", "undo", "redo"]


class Act(Record):
    """The body of `POST /act`."""

    painting: str
    tab: Id
    id: Id
    image: str = ""
    content: str | None = None
    """What the image held when the page opened it."""
    action: Annotated[
        _Paint | _Outline | _Accept | _Delete | _Merge | _Split | _Reclass | _ChangeClass | _Plain,
        Field(discriminator="kind"),
    ]


class Actions:
    """Does one at a time, whichever thread asks."""

    def __init__(
        self,
        store: Store,
        gallery: Gallery,
        ink: Ink,
        renderer: Renderer,
        predict: Callable[[str, Window], list[Patch]],
    ) -> None:
        self._store, self._gallery, self._ink, self._renderer, self._predict = store, gallery, ink, renderer, predict
        self.objects = Objects(store, gallery, ink)
        self.painting_id = key_of(str(store.folder.folder.resolve()))
        self._lock = threading.Lock()

    def state(self, key: str, tab: str) -> dict[str, Any]:
        store = self._store

        def offer(number: int | None) -> dict[str, str | None] | None:
            return {"label": label_of(store.history.steps[number]), "image": store.image_of(number)} if number else None

        with self._lock:
            objects = 0
            with suppress(MaskwrightError):  # The page says so when that image is opened.
                objects = len(self._ink.objects(key))
            return {
                "painting": self.painting_id,
                "version": store.version,
                "classes": [one.model_dump() for one in store.painting.classes],
                "painted": {key: sorted({one.origin for one in of.values()}) for key, of in store.painted().items()},
                "undo": offer(store.history.to_undo(tab)),
                "redo": offer(store.history.to_redo(tab)),
                "objects": objects,
            }

    def do(self, act: Act) -> dict[str, Any]:
        """Gives the class or the objects that it has made, also when it is sent again."""
        if act.painting != self.painting_id:
            raise MaskwrightError("This page belongs to another painting. Reload it.")
        done, predicted = self._store.history.by_id, []
        if isinstance(act.action, _Accept) and act.id not in done:
            predicted = self._predict(act.image, act.action.window)  # Other tabs paint on meanwhile.
        with self._lock:
            if act.id not in done:
                self._do(act, predicted)
            step = done.get(act.id)
        if step is None or step.id != act.id:
            return {}
        if isinstance(step, ClassChange):
            return {} if step.before else {"class": step.after.number}
        return {"objects": step.new_objects} if step.new_objects else {}

    def export(self, folder: Path) -> None:
        write_labels(self._store, self._gallery, self._ink, folder, self._lock)

    def _do(self, act: Act, predicted: list[Patch]) -> None:
        action, step = act.action, Step(id=act.id, tab=act.tab)
        if isinstance(action, _ChangeClass):
            self._store.change_class(step=step, **action.model_dump(exclude={"kind"}, exclude_none=True))
        elif action.kind == "new-class":
            self._store.add_class(step=step)
        elif isinstance(action, _Plain):
            self._toggle(act)
        else:
            content = self._gallery.fingerprint(act.image)
            if act.content not in (None, content.pixels, content.files):
                raise MaskwrightError("That was painted on an image that has been replaced since. Reload the page.")
            if isinstance(action, _Paint):
                self._paint(act, action)
            elif isinstance(action, _Outline):
                self._outline(act, action)
            elif isinstance(action, _Accept):
                self._accept(act, predicted)
            else:
                self._edit(act, action)

    def _fill(self, act: Act, number: int, patches: Sequence[Patch], origin: Origin = "hand", **more: Any) -> None:
        self._store.add(act.image, Mark(id=act.id, tool="fill", number=number), patches, origin, tab=act.tab, **more)

    def _has_objects(self, number: int) -> bool:
        return number not in (NO_CLASS, self._store.painting.background)

    def _paint(self, act: Act, action: _Paint) -> None:
        """A stroke may have waited for the server. If its object has gone meanwhile, it is kept like any other."""
        mark, instance, new = action.mark.replace(id=act.id), 0, tuple[int, ...]()
        if action.object and mark.number != NO_CLASS and (found := self.objects.find(act.image, action.object)):
            mark, instance = mark.replace(number=found.number), action.object
        elif mark.tool == "polygon" and self._has_objects(mark.number):
            (instance,) = new = self._store.new_ids(1)
        patches = []
        if mark.tool == "fill":
            filled = self._ink.flood(act.image, mark, self._renderer, action.display)
            patches = [Patch.of(filled.unpacked(), filled.window, np.full(filled.window[2:], instance))]
        self._store.add(act.image, mark, patches, tab=act.tab, object=instance, new_objects=new)

    def _outline(self, act: Act, action: _Outline) -> None:
        earlier = self.objects.find(act.image, action.object or 0)
        own = action.object if earlier and action.object else 0
        region = self.objects.free_part(act.image, action.patch, own)
        new = self._store.new_ids(1) if not own and self._has_objects(action.number) else ()
        patches = self.objects.removal(act.image, earlier.region) if earlier else []
        patches += region.patches(action.number, new[0] if new else own)
        self._fill(act, action.number, patches, "click", new_objects=new)

    def _accept(self, act: Act, predicted: list[Patch]) -> None:
        patches = []
        for patch in predicted:
            numbers = patch.unpacked() * (self._ink.numbers(act.image, patch.window) == NO_CLASS)
            if numbers.any():
                patches.append(Patch.of(numbers, patch.window, patch.unpacked_objects()))
        if not patches:
            raise MaskwrightError("Nothing to accept: what is predicted here has a label already.")
        patches, new = self._store.with_new_ids(patches)
        self._fill(act, NO_CLASS, patches, "model", new_objects=new)

    def _edit(self, act: Act, action: _Delete | _Merge | _Split | _Reclass) -> None:
        ids = list(dict.fromkeys(action.objects)) if isinstance(action, _Merge) else [action.object]
        if isinstance(action, _Merge) and len(ids) < 2:
            raise MaskwrightError("Select two or more objects to merge.")
        (region, number), *others = (self.objects.get(act.image, one) for one in ids)
        new = self._store.new_ids(1) if isinstance(action, _Split) else ()
        if isinstance(action, _Delete):
            patches = self.objects.removal(act.image, region)
        elif isinstance(action, _Merge):
            patches = [patch for other in others for patch in other.region.patches(number, ids[0])]
        elif isinstance(action, _Split):
            patches = cut_off(region, action.points).patches(number, *new)
        elif action.number == number:
            return
        else:
            self._require_shown({action.number}, "That class is deleted.")
            number = action.number
            patches = region.patches(number, ids[0] if self._has_objects(number) else 0)
        self._fill(act, number, patches, edit=action.kind, new_objects=new)

    def _classes_in(self, step: Stroke | ClassChange) -> set[int]:
        if isinstance(step, ClassChange):
            return {step.after.number}
        return {step.number, *(int(shape.name) for shape in self._ink.shapes(step))} - {NO_CLASS}

    def _require_shown(self, numbers: set[int], cause: str) -> None:
        for number in numbers:
            if (one := self._store.class_of(number)).deleted:
                raise MaskwrightError(f"{cause} Restore “{one.name}” first.")

    def _toggle(self, act: Act) -> None:
        history, verb = self._store.history, act.action.kind
        number = history.to_undo(act.tab) if verb == "undo" else history.to_redo(act.tab)
        if number is None:
            raise MaskwrightError(f"Nothing to {verb}.")
        step = history.steps[number]
        if isinstance(step, Stroke):
            if (key := self._store.image_of(number)) != act.image:
                raise MaskwrightError(f"That was on {self._gallery.name(key or '')}. Open it to {verb} it.")
            self._require_shown(self._classes_in(step), f"What you would {verb} cannot be seen: its class is deleted.")
        elif verb == "undo" and (step.before is None or step.before.deleted > step.after.deleted):
            later = (one for place, one in history.steps.items() if place > number and not one.undone)
            if any(step.after.number in self._classes_in(one) for one in later):
                raise MaskwrightError(f"That cannot be undone: “{step.after.name}” has been used elsewhere since.")
        self._store.toggle(number, act.id)
