"""The history of actions: undo and redo in two tabs, across restarts, against a plain reference."""

import io
import zipfile
from dataclasses import dataclass
from itertools import count

import numpy as np
import tifffile
from helpers import blob_set, understood
from paint_client import outline_of
from PIL import Image

import maskwright
from maskwright.apps.paint.loading import load_labels
from maskwright.apps.paint.store import new_fill
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions
from maskwright.schema.painting import Patch, Stroke
from maskwright.schema.window import Window

SIZE = 60, 72
BACKGROUND = 1


@dataclass
class Done:
    """Layers of (pixels, class, object) on an image, or a class that was deleted or restored."""

    tab: str
    image: str | None
    number: int
    layers: tuple = ()
    deleted: bool = False
    undone: bool = False

    def classes(self):
        return {self.number, *(number for _, number, _ in self.layers)}


class Reference:
    def __init__(self):
        self.done, self.deleted, self.redoable = [], set(), {"first": [], "second": []}
        self.ids = count(1)

    def drawn(self, image, *, with_objects=True):
        numbers, objects = np.zeros((2, *SIZE), int)
        for pixels, number, one in (
            layer for step in self.done if step.image == image and not step.undone for layer in step.layers
        ):
            if number not in self.deleted and (with_objects or not one):
                numbers[pixels], objects[pixels] = number, one
        return numbers, objects

    def removal(self, image, pixels):
        under = self.drawn(image, with_objects=False)[0]
        return [(pixels, 0, 0), *((pixels & (under == number), number, 0) for number in np.unique(under[pixels]))]

    def add(self, step):
        self.done.append(step)
        self.redoable[step.tab] = []

    def to_undo(self, tab):
        return next((step for step in self.done[::-1] if step.tab == tab and not step.undone), None)

    def toggle(self, kind, tab, image):
        """Whether it is done."""
        step = self.to_undo(tab) if kind == "undo" else next(iter(self.redoable[tab][::-1]), None)
        if step is None or (step.image and (step.image != image or step.classes() & self.deleted)):
            return False
        if not step.image:
            later = self.done[[one is step for one in self.done].index(True) + 1 :]
            is_used = any(step.number in one.classes() for one in later if not one.undone)
            if kind == "undo" and not step.deleted and is_used:
                return False
            (self.deleted.add if step.deleted == (kind == "redo") else self.deleted.discard)(step.number)
        step.undone = kind == "undo"
        self.redoable[tab] = [*self.redoable[tab], step] if step.undone else self.redoable[tab][:-1]
        return True


def random_action(rng, reference, tab, image):
    """The action, and whether the server should take it. The reference has then done it."""
    numbers, objects = reference.drawn(image)
    present = rng.permutation(np.setdiff1d(objects, 0)).tolist()
    number, (top, left), (height, width) = int(rng.integers(1, 4)), rng.integers(0, 40, 2), rng.integers(6, 20, 2)
    top, left, bottom, right = map(int, (top, left, top + height, left + width))
    box, (rows, columns) = np.zeros(SIZE, bool), np.indices(SIZE)
    box[top:bottom, left:right] = True
    kinds = ["brush", "polygon", "outline", "class", "undo", "undo", "undo", "redo", "redo"]
    kind = str(rng.choice(kinds + ["delete", "merge", "split", "reclass", "add", "refine"] * (len(present) > 1)))
    first, second, *_ = *present, 0, 0
    own, own_number = objects == first, int(numbers[objects == first][0])
    if kind in ("undo", "redo"):
        return {"kind": kind}, reference.toggle(kind, tab, image)
    if kind == "class":
        number = min(reference.deleted, default=int(rng.integers(2, 4)))
        reference.deleted ^= {number}
        reference.add(Done(tab, None, number, deleted=number in reference.deleted))
        return {"kind": "class", "number": number, "deleted": number in reference.deleted}, True
    if number in reference.deleted:
        number = BACKGROUND
    if kind in ("brush", "add"):
        number, one = (own_number, first) if kind == "add" else (number * int(rng.random() < 0.7), 0)
        mark = {"tool": "brush", "number": number, "points": [(left, top), (right, top)], "width": 5}
        action = {"kind": "stroke", "mark": mark, "object": one}
        layers = [(np.hypot(rows - top, columns - columns.clip(left, right)) <= 2.5, number, one)]
    elif kind == "polygon":
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        action = {"kind": "stroke", "mark": {"tool": "polygon", "number": number, "points": corners}}
        layers = [(box, number, 0 if number == BACKGROUND else next(reference.ids))]
    elif kind in ("outline", "refine"):
        number, one = (own_number, first) if kind == "refine" else (number, 0)
        action = {"kind": "outline", "number": number, "patch": outline_of(box), "object": one}
        free = box & np.isin(objects, (0, one))
        if not free.any():
            return action, False
        layers = reference.removal(image, own) if one else []
        layers.append((free, number, one or (0 if number == BACKGROUND else next(reference.ids))))
    elif kind == "delete":
        action, number, layers = {"kind": "delete-object", "object": first}, own_number, reference.removal(image, own)
    elif kind == "merge":
        action, number = {"kind": "merge-objects", "objects": [first, second]}, own_number
        layers = [(objects == second, number, first)]
    elif kind == "reclass" and number != own_number:
        action = {"kind": "reclass-object", "object": first, "number": number}
        layers = [(own, number, first * (number != BACKGROUND))]
    elif kind == "split" and own.sum() == own.any(0).sum() * own.any(1).sum() == np.prod(np.ptp(own.nonzero(), 1) + 1):
        x = int(columns[own].min()) + 1
        action, number = {"kind": "split-object", "object": first, "points": [(x, -5), (x, 70)]}, own_number
        if columns[own].max() < x + 4:
            return {"kind": "delete-object", "object": 0}, False
        layers = [(own & (columns < x), number, next(reference.ids))]
    else:
        return {"kind": "merge-objects", "objects": [first, first]}, False
    reference.add(Done(tab, image, number, tuple(layers)))
    return action, True


def ranks(objects):
    return np.searchsorted(np.union1d(objects, 0), objects)


def assert_stored_and_exported(client, reference):
    catalog = read_catalog(client.out, DataOptions(objects=True), split="all")
    archive = zipfile.ZipFile(io.BytesIO(client.ask("GET /labels.zip")))
    names = {one["name"]: one["number"] for one in client.ask("GET /state")["classes"]}
    by_index = np.array([*(names[name] for name in catalog.classes.names), 0])
    by_value = np.zeros(256, int)
    for value, name, *_ in (row.split(",") for row in archive.read("classes.csv").decode().splitlines()[1:]):
        by_value[int(value)] = names.get(name, 0)
    samples = {sample.name: sample for sample in catalog.samples}
    for key in client.gallery.sources:
        name, (numbers, objects) = client.gallery.name(key), reference.drawn(key)
        if numbers.any():
            with SampleReader.of(samples[name], catalog.classes, catalog.bands) as reader:
                np.testing.assert_array_equal(by_index[reader.labels()], numbers)
                np.testing.assert_array_equal(reader.numbers(reader.image.whole, reader.labels()).clip(0), objects)
            np.testing.assert_array_equal(by_value[np.array(Image.open(archive.open(f"masks/{name}")))], numbers)
        if objects.any():
            np.testing.assert_array_equal(
                tifffile.imread(io.BytesIO(archive.read(f"objects/{name[0]}.tif"))), ranks(objects)
            )


def test_the_ink_the_disk_and_the_export_agree_with_a_reference_through_random_actions(start):
    rng, reference, client = np.random.default_rng(0), Reference(), start(classes=0)
    for name in ("background", "cell", "bead"):
        client.store.add_class(name)
    keys = list(client.gallery.sources)[:2]
    for turn in range(1, 121):
        tab, image = str(rng.choice(["first", "second"])), keys[rng.random() < 0.2]
        action, is_taken = random_action(rng, reference, tab, image)
        client.tab, client.image = tab, image
        state = client.act(sent_as=f"turn-{turn}", **action)
        assert client.status == (200 if is_taken else 400), (turn, action, state)
        if turn % 60 == 0:
            client = start(client.gallery.folder, classes=0)
            client.tab, client.image = tab, image
            assert_stored_and_exported(client, reference)
        if is_taken and turn % 5 == 0:
            assert client.act(sent_as=f"turn-{turn}", **action)["made"] == state["made"]
        numbers, objects = reference.drawn(image)
        state, codes = client.ask("GET /state", tab=tab), client.codes()
        np.testing.assert_array_equal([codes % 256, codes >> 9], [numbers, objects], f"{turn}: {action}")
        assert state["objects"] == len(np.setdiff1d(objects, 0))
        assert (bool(state["undo"]), bool(state["redo"])) == (
            bool(reference.to_undo(tab)),
            bool(reference.redoable[tab]),
        )


def test_undo_after_deleting_a_class_brings_it_back_before_it_takes_a_stroke(start):
    client = start()
    client.stroke(1, (10, 10))
    client.stroke(2, (20, 10))
    assert client.act("class", number=2, deleted=True)["undo"] == {"label": "deleting “class 2”", "image": None}
    assert client.act("undo")["undo"] == {"label": "a stroke", "image": client.image}
    assert set(np.unique(client.ink())) == {0, 1, 2}


def test_undoing_a_class_spares_what_another_tab_has_done_with_it(start):
    client = start(classes=0)
    assert client.act("new-class")["made"] == {"class": 1}
    client.act("class", number=1, name="pond", color="#111111")
    client.tab = "second"
    client.act("class", number=1, name="lake")
    client.tab = "first"
    (one,) = client.act("undo")["classes"]
    assert (one["name"], one["color"] == "#111111") == ("lake", False)
    assert "used elsewhere" in client.act("undo")["detail"]
    assert client.act("new-class")["made"] == {"class": 2}
    assert [len(client.act(kind)["classes"]) for kind in ("undo", "redo")] == [1, 2]


def test_undo_stops_at_a_loaded_mask_and_nothing_is_accepted_over_it(start, trained):
    client = start(trained[0] / "test", classes=0, predictor=maskwright.load(trained[1])._predictor)
    load_labels(read_catalog(trained[0] / "test", DataOptions()), client.store, client.gallery)
    loaded = client.ink()
    client.stroke(2, (1, 1))
    assert client.act("undo")["undo"] is None
    assert client.act("undo")["detail"] == "Nothing to undo."
    assert "Nothing to accept" in client.act("accept", window=[0, 0, *loaded.shape])["detail"]
    assert client.ask("GET /state")["painted"][client.image] == ["file"]
    np.testing.assert_array_equal(client.ink(), loaded)


def test_an_action_that_cannot_be_written_is_not_shown_and_can_be_sent_again(start, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    client = start()
    with monkeypatch.context() as patch:
        patch.setattr(Stroke, "save", full)
        assert "No space" in client.stroke(1, (10, 10), sent_as="a")["detail"]
    assert not client.ink().any()
    client.stroke(1, (10, 10), sent_as="a")
    assert start(classes=0).ink()[10, 10] == 1


def test_the_exported_labels_have_colours_and_read_back_as_they_were(start, tmp_path):
    images = blob_set(tmp_path / "data", 2) / "images"
    client = start(images)
    client.act("class", number=2, name="pond, deep", color="#123456")
    for number in (1, 2, 3):
        client.stroke(number, (10 * number, 10))
    zipfile.ZipFile(io.BytesIO(client.ask("GET /labels.zip"))).extractall(tmp_path / "labels")
    assert Image.open(tmp_path / "labels/masks/s0n0.png").convert("RGB").getpixel((20, 10)) == (0x12, 0x34, 0x56)
    again, masks = understood(images, masks=tmp_path / "labels/masks", classes=tmp_path / "labels/classes.csv")
    result, painted = understood(client.out)
    assert [(one.name, one.value) for one in again.classes] == [(one.name, one.value) for one in result.classes]
    np.testing.assert_array_equal(masks["s0n0"], painted["s0n0"])


def test_downloaded_labels_stay_model_made(start, tmp_path):
    images = blob_set(tmp_path / "data", 3) / "images"
    client = start(images)
    accepted, corrected, by_hand = client.gallery.sources
    for key, origin in ((accepted, "model"), (corrected, "model"), (corrected, "hand"), (by_hand, "hand")):
        client.store.add(key, new_fill(), [Patch.of(np.array([[1, 2]]), Window(0, 0, 1, 2))], origin)
    zipfile.ZipFile(io.BytesIO(client.ask("GET /labels.zip"))).extractall(tmp_path / "labels")
    catalog = read_catalog(images, DataOptions(masks=(str(tmp_path / "labels/masks"),)))
    marks = [(one.is_model_made, one.sources.label.is_corrected) for one in catalog.samples]
    assert (marks, catalog.split("val")) == ([(True, False), (True, True), (False, False)], catalog.samples[2:])
